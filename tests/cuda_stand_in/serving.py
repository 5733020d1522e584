"""Loading and serving whole models on the pretend GPU."""

import itertools
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np

from ap2serve.backend.devices import choose_device
from ap2serve.backend.gpu import KeptRunner
from ap2serve.backend.load_check import LoadCheck
from ap2serve.inference.runtime import Runtime
from tests.cuda_stand_in.stand_in import configured

_unused_numbers = itertools.count(1)


@contextmanager
def unchecked():
    """No whole model passes its checks at load here, since the provider's kernels compute nothing.

    Its outputs would be whatever the memory last held, at times a NaN, so they become zeros.
    """
    run = KeptRunner.run
    with ExitStack() as patches:
        patches.enter_context(
            patch.object(KeptRunner, "run", lambda *given: [*map(np.zeros_like, run(*given))])
        )
        for owner, name in ((LoadCheck, "compare"), (Runtime, "_check")):
            patches.enter_context(patch.object(owner, name, lambda *_: None))
        yield


@contextmanager
def unused_gpu():
    """The name of a GPU that has no limit or arena yet. A process sets them up once for each."""
    number = next(_unused_numbers)
    with configured(devices=number + 1):
        yield f"cuda:{number}"


@contextmanager
def own_gpu(memory_mb=None):
    with unused_gpu() as name:
        yield choose_device(name, 1, gpu_memory_mb=memory_mb)
