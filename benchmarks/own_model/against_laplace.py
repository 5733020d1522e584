"""The posterior's variances beside those of laplace-torch, on a small network."""

import torch
from laplace import Laplace
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ap2zoo.calibration.posterior import curvature
from ap2zoo.ops.posterior import squares
from ap2zoo.tasks.classification import SOFTMAX

PRECISION, CLASSES = 3.0, 4


class WithOne(nn.Module):
    """laplace-torch gives a bias a block of its own. As a feature, it shares the weights' block, as ours does."""

    def forward(self, x):
        return nn.functional.pad(x, (0, 1), value=1)


def main():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(10, 8), nn.Tanh())
    model, inputs = (
        nn.Sequential(body, WithOne(), nn.Linear(9, CLASSES, bias=False)),
        3 * torch.randn(2020, 10),
    )
    with torch.no_grad():
        model[2].weight.mul_(4)
        features, logits = body(inputs), model(inputs)
    theirs = Laplace(model, "classification", "last_layer", "kron", prior_precision=PRECISION)
    theirs.fit(DataLoader(TensorDataset(inputs[20:], logits[20:].argmax(1)), batch_size=2000))
    centring = torch.eye(CLASSES) - 1 / CLASSES  # a softmax ignores the logits' mean
    expected = centring @ theirs._glm_predictive_distribution(inputs[:20])[1] @ centring
    ours = curvature(features[20:], logits[20:], SOFTMAX).weights(PRECISION)
    along = squares(ours, features[:20]) @ ours["variances"].T
    found = ours["mixing"] @ along.diag_embed() @ ours["mixing"].T
    gap = ((found - expected).abs().amax((1, 2)) / expected.abs().amax((1, 2))).max()
    print(f"The logits' covariances of 20 new inputs differ by at most {gap:.2%} of their largest entry.")


if __name__ == "__main__":
    main()
