"""The server's own `--max-error`, for requests that give none. It never makes a request fail."""

import logging

from ap2serve.errors import OptionError
from ap2serve.inference.model import Model
from ap2serve.inference.options import Options
from ap2serve.methods import Method
from ap2serve.serving.logs import log


def with_default_max_error(options: Options, model: Model, max_error: float | None) -> Options:
    """The options stay as they are where the model cannot offer a decision with them."""
    if max_error is None or options.max_error is not None or _obstacle(options, model, max_error):
        return options
    return options.model_copy(update={"max_error": max_error})


def announce_default_max_error(model: Model, max_error: float) -> None:
    """Says, as a model is loaded, which of its requests will go without a decision."""
    obstacles = {
        method: _obstacle(model.task.plain_options(method), model, max_error)
        for method in (Method.AP2, Method.AP1)
    }
    named = {"model": model.name, "version": model.version, "max_error": max_error}
    for method, obstacle in obstacles.items():
        if obstacle:
            log(logging.WARNING, "no decisions by default", **named, method=method, cause=obstacle)
    if methods := [method for method, obstacle in obstacles.items() if not obstacle]:
        only = f"{' and '.join(methods)}, with calibration=full and no input noise"
        log(logging.INFO, "decisions by default", **named, only_for=only)


def why_no_decisions(model: Model, max_error: float | None) -> str | None:
    """Why a classifier's ordinary requests would go without the decision that the server was told to give."""
    if max_error is None or "max_error" not in model.task.takes:
        return None
    return _obstacle(model.task.plain_options(Method.AP2), model, max_error)


def _obstacle(options: Options, model: Model, max_error: float) -> str | None:
    try:
        model.task.check_options(options.model_copy(update={"max_error": max_error}))
    except OptionError as error:
        return str(error)
    return None
