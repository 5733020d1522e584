"""The server's own `--max-error` and `--max-miss`, for requests that give none."""

import logging
from collections.abc import Mapping
from typing import Any

from ap2serve.errors import OptionError
from ap2serve.inference.model import Model
from ap2serve.inference.options import Options
from ap2serve.methods import Method
from ap2serve.serving.logs import log

Promises = Mapping[str, object]  # by the option's name


def with_default_promises(options: Options, model: Model, promises: Promises) -> Options:
    """Nothing is accepted without them. Where they cannot be kept, a request gets no decision, or is refused one."""
    lacking: dict[str, Any] = {name: one for name, one in promises.items() if getattr(options, name) is None}
    if options.decides and not lacking.get("max_miss", {}).keys() & model.task.output_names:
        lacking.pop("max_miss", None)  # it is about another model's classes
    if not lacking:
        return options
    if not (obstacle := _obstacle(options, model, lacking)):
        return options.model_copy(update=lacking)
    if not options.decides:
        return options
    model.task.check_options(options)  # its own fault comes first
    (name,) = lacking
    raise OptionError(
        f"The server's --{name.replace('_', '-')} applies too, unless the request gives a {name}. {obstacle}",
        code=f"{name}_unavailable",
    )


def announce_default_promises(model: Model, promises: Promises) -> None:
    """Says, as a model is loaded, which of its requests will go without a decision."""
    obstacles = {
        method: _obstacle(model.task.plain_options(method), model, promises)
        for method in (Method.AP2, Method.AP1)
    }
    named = {"model": model.name, "version": model.version, **promises}
    for method, obstacle in obstacles.items():
        if obstacle:
            log(logging.WARNING, "no decisions by default", **named, method=method, cause=obstacle)
    if methods := [method for method, obstacle in obstacles.items() if not obstacle]:
        only = f"{' and '.join(methods)}, with calibration=full and no input noise"
        log(logging.INFO, "decisions by default", **named, only_for=only)


def why_no_decisions(model: Model, promises: Promises) -> str | None:
    """Why a classifier's ordinary requests would go without the decision that the server was told to give."""
    if not promises or "max_error" not in model.task.takes:
        return None
    return _obstacle(model.task.plain_options(Method.AP2), model, promises)


def _obstacle(options: Options, model: Model, promises: Promises) -> str | None:
    try:
        model.task.check_options(options.model_copy(update=promises))
    except OptionError as error:
        return str(error)
    return None
