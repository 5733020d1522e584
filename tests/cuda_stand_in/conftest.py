"""These tests need onnxruntime-gpu and the stand-in libraries. Run them with `make test-cuda-stand-in`."""

import pytest

from ap2serve.backend.devices import choose_device
from tests.cuda_stand_in.stand_in import use_emulated_kernels

use_emulated_kernels()


@pytest.fixture(scope="session")
def gpu():
    return choose_device("cuda", threads=1)


@pytest.fixture(scope="session")
def cpu():
    return choose_device("cpu", threads=1)
