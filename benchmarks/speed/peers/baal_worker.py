"""MC-100 by baal, at the fastest of its settings. Runs once for each line on stdin, and answers with a line.

Usage: baal_worker.py MODULE_AND_INPUTS.pt THREADS
"""

import sys
import time
from copy import deepcopy
from itertools import pairwise

import torch
from baal.bayesian.caching_utils import MCCachingModule
from baal.bayesian.dropout import patch_module
from baal.modelwrapper import ModelWrapper, TrainingArgs
from torch import nn
from torch.nn.utils import fusion

SAMPLES = 100
MOST_REPLICATED_VALUES = 4e6  # of the input; more would take gigabytes of activations


def fold_batch_norms(module):
    """As our export does. Max pooling may stand between, since these norms' scales are positive."""
    for block in [block for block in module.modules() if isinstance(block, nn.Sequential)]:
        places = [index for index, layer in enumerate(block) if not isinstance(layer, nn.MaxPool2d)]
        for first, second in pairwise(places):
            if isinstance(block[second], nn.BatchNorm1d | nn.BatchNorm2d):
                conv = isinstance(block[first], nn.Conv2d)
                fuse = fusion.fuse_conv_bn_eval if conv else fusion.fuse_linear_bn_eval
                block[first], block[second] = fuse(block[first], block[second]), nn.Identity()
    return module


def predictor(module, inputs, replicate, layout):
    model = patch_module(fold_batch_norms(deepcopy(module))).to(memory_format=layout)
    model = model if replicate else MCCachingModule(model)  # runs the part before dropout only once
    wrapper = ModelWrapper(model.eval(), TrainingArgs(use_cuda=False, replicate_in_memory=replicate))

    def predict(samples=SAMPLES):
        fresh = (inputs + torch.rand(1) / 100).to(memory_format=layout)  # or the cache would hit across calls
        probabilities = wrapper.predict_on_batch(fresh, samples).softmax(1)
        assert probabilities.var(2).max() > 0, "dropout is off"
        return probabilities.mean(2)

    return predict


def seconds(predict, samples):
    predict(2)
    start = time.perf_counter()
    predict(samples)
    return time.perf_counter() - start


torch.set_num_threads(int(sys.argv[2]))
module, inputs = torch.load(sys.argv[1], weights_only=False)
may_replicate = inputs.numel() * SAMPLES <= MOST_REPLICATED_VALUES
candidates = {
    f"{'replicated' if replicate else 'looped'}, {name}": predictor(module, inputs, replicate, layout)
    for replicate in {False, may_replicate}
    for name, layout in (("channels first", torch.contiguous_format), ("channels last", torch.channels_last))
}
best = min(candidates, key=lambda name: seconds(candidates[name], SAMPLES if may_replicate else 3))
print(best, flush=True)
for _ in sys.stdin:
    candidates[best]()
    print(flush=True)
