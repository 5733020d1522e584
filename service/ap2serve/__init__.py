"""Serving of image classifiers and regression models with their uncertainty. Never imports torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from ap2serve.errors import Ap2Error

if TYPE_CHECKING:
    from ap2serve.api import Predictor, RegressionReply, Regressor
    from ap2serve.client import Client
    from ap2serve.tasks.replies import Prediction, Reply

__all__ = ["Ap2Error", "Client", "Prediction", "Predictor", "RegressionReply", "Regressor", "Reply"]

_MODULES = {
    "Client": "client",
    "Predictor": "api",
    "Prediction": "tasks.replies",
    "Reply": "tasks.replies",
    "Regressor": "api",
    "RegressionReply": "api",
}


def __getattr__(name: str) -> object:
    # Imported on first use, so that `ap2 --help` waits for neither onnx nor Pillow.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
