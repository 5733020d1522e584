"""One graph, ready to run on a device in the fastest form that gives the right numbers."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from ap2serve.backend.devices import Device
from ap2serve.backend.engine import ONE_CORE, open_session, session_options
from ap2serve.backend.forms import Form, cpu_forms, cuda_forms, inputs_of, made_up_feeds
from ap2serve.errors import DeviceError

logger = logging.getLogger(__name__)


class Session:
    """Safe to run from several threads at once.

    Native kernels, the blocked layout and anything on a GPU are first compared with the portable graph,
    that is, the ONNX functions on the CPU. `native=False` asks for the functions on either device.
    """

    def __init__(self, model: ModelProto, device: Device, *, native: bool = True) -> None:
        self.input_names = [value.name for value in inputs_of(model)]
        self.output_names = [value.name for value in model.graph.output]
        *faster, last = (cuda_forms if device.name == "cuda" else cpu_forms)(model, device, native)
        for form in faster:
            try:
                self._take(form, model, device)
                return
            except Exception as error:  # whatever is wrong with this form, the next one may do
                problem = "Graph %s falls back to a slower form, since %s in the %s layout failed: %s"
                logger.warning(problem, model.graph.name, form.kernels, form.layout, error)
        self._take(last, model, device)

    def run(self, feeds: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
        return self._runner.run(self.output_names, feeds)

    def _take(self, form: Form, model: ModelProto, device: Device) -> None:
        self._runner = form.open()
        self.kernels, self.layout = form.kernels, form.layout
        if not form.needs_check:
            return
        # Another seed than warming used, so that a replay that ignores its inputs is caught.
        feeds = made_up_feeds(model, size=2, seed=1)
        portable = open_session(model, ONE_CORE, session_options(ONE_CORE)).run(None, feeds)
        for name, got, expected in zip(self.output_names, self.run(feeds), portable, strict=True):
            allowed = 1e-3 * np.abs(expected).max(initial=0) + 1e-5
            if got.shape != expected.shape or not np.all(np.abs(got - expected) <= allowed):
                advice = " Use --device cpu." if device.name == "cuda" else ""
                raise DeviceError(
                    f"On {device.name}, output {name} of graph {model.graph.name} "
                    f"differs from that of the portable graph.{advice}"
                )
