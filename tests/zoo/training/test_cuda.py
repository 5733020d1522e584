"""Training and diagnosis on a GPU, against the CPU."""

import numpy as np
import pytest
import torch

from ap2zoo.data.sources import open_data
from ap2zoo.evaluation.layers import diagnose
from ap2zoo.moments.base import Moments
from ap2zoo.tasks.classification import SOFTMAX
from ap2zoo.training.learner import Learner
from ap2zoo.training.preparation import prepare, untrained
from ap2zoo.training.recipe import Recipe

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("normalisation", "compiled"), [("batch", False), ("analytic", False), ("batch", True)]
)
def test_an_analytic_step_has_the_gradient_that_the_cpu_finds(bars_data, normalisation, compiled):
    recipe = Recipe(arch="all-cnn", width=0.25, normalisation=normalisation, balance=True)
    prepared = prepare(open_data(bars_data), recipe)

    def gradient(learner):
        learner.step(0, np.arange(128), 0.0)
        return torch.cat([w.grad.flatten().cpu() for w in learner.weights.values() if w.requires_grad])

    expected = gradient(Learner(prepared, recipe, SOFTMAX, "cpu", False))
    found = gradient(Learner(prepared, recipe, SOFTMAX, "cuda", compiled))
    assert (found - expected).norm() < (0.05 if compiled else 0.01) * expected.norm()


def test_a_diagnosis_agrees_with_the_cpus():
    torch.manual_seed(0)
    network = untrained(Recipe(arch="lenet5", normalisation="analytic-init"), (1, 16, 16), 10)
    images = torch.randn(4, 1, 16, 16)
    cpu, cuda = (diagnose(network, Moments(images.to(device)), 4000, SOFTMAX) for device in ("cpu", "cuda"))
    for expected, found in zip(cpu.layers, cuda.layers, strict=True):
        assert found.sampled_std == pytest.approx(expected.sampled_std, rel=0.05)
        assert found.ap2_std_factor == pytest.approx(expected.ap2_std_factor, rel=0.05)
