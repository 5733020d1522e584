"""The parts of the OpenAPI document that FastAPI cannot infer, since these routes read their own bodies."""

import base64
import copy
import re
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from ap2serve.bundle.files import DEFAULT_MODEL, resolve
from ap2serve.http.errors import ErrorReply
from ap2serve.inference.options import OPTIONS, Options
from ap2serve.methods import Method
from ap2serve.serving.registry import Registry

Json = dict[str, Any]

_ERRORS = {
    400: "An image, an option or the body is bad.",
    401: "The server has API keys, and the request has none of them.",
    404: "There is no such model, version or stored image.",
    408: "The body did not arrive in time.",
    413: "The body, an image, or the number of images is over its limit.",
    415: "The body is compressed.",
    503: "The server is too busy, stuck or shutting down. Try again after `Retry-After` seconds.",
    504: "The deadline passed, or is too short for the work.",
}
_BINARY = {"type": "string", "format": "binary"}
_NESTED_SCHEMAS: Json = {}  # those that the bodies of `json_body` refer to


def errors(*statuses: int) -> dict[int | str, Json]:
    return {status: {"model": ErrorReply, "description": _ERRORS[status]} for status in statuses}


def json_body(kind: type[BaseModel]) -> Json:
    schema = kind.model_json_schema(ref_template="#/components/schemas/{model}")
    _NESTED_SCHEMAS.update(schema.pop("$defs", {}))
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def path_parameters(path: str) -> list[Json]:
    """FastAPI would infer these from a dependency, but that adds 0.1 ms, a tenth of a small request."""
    schemas = {"model": {"type": "string"}, "version": {"type": "integer", "minimum": 1}}
    return [
        {"name": name, "in": "path", "required": True, "schema": schemas[name]}
        for name in re.findall(r"{(\w+)}", path)
    ]


def complete(app: FastAPI, with_keys: bool) -> None:
    """Adds the examples, the API key, and the schemas that only `openapi_extra` refers to."""

    def document() -> Json:
        spec = copy.deepcopy(FastAPI.openapi(app))
        _add_examples(spec["paths"], app.state.service.registry)
        spec["components"]["schemas"] |= _NESTED_SCHEMAS
        if with_keys:
            spec["components"]["securitySchemes"] = {"apiKey": {"type": "http", "scheme": "bearer"}}
            spec["security"] = [{"apiKey": []}]
        return spec

    app.openapi = document  # type: ignore[method-assign]


def _add_examples(paths: Json, registry: Registry) -> None:
    """For a model that is in service now, so that "Try it out" works with what it fills in."""
    newest = [registry.find(name) for name in registry.models]
    model = min(newest, key=lambda model: (model.task.reads != "image", model.name != registry.default))
    named: Json = {"model": model.name, "version": model.version}
    options = model.task.plain_options(Method.AP2).model_dump(exclude_defaults=True) | {"method": Method.AP2}
    # A built-in picture, since the document needs no key and a model's own samples may be private.
    image = base64.b64encode(sorted(resolve(DEFAULT_MODEL).glob("sample-*.png"))[1].read_bytes()).decode()
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [image]}
    bodies = {
        "predict": {"images": [image], "model": model.name, **options},
        "infer": {"inputs": [tensor], "parameters": options},
        # With no true label, trying it counts nothing.
        "feedback": {**named, "predictions": [{"label": model.task.output_names[0]}], "labels": [None]},
    }
    for path, operations in paths.items():
        for operation in operations.values():
            for parameter in operation.get("parameters", ()):
                if parameter["in"] == "path":
                    parameter["example"] = named.get(parameter["name"], "0" * 32)
            if body := bodies.get(path.rpartition("/")[2]):
                operation["requestBody"]["content"]["application/json"]["example"] = body


def _option_schemas() -> dict[str, Json]:
    """Without defaults, which Swagger UI would send both in the query and in the form."""
    schemas, declared = {}, Options.model_json_schema()["properties"]
    for name in OPTIONS:
        schema = declared[name]
        given = schema.get("anyOf", [schema])[0]
        schemas[name] = {key: value for key, value in given.items() if key not in ("default", "title")}
        schemas[name]["description"] = schema["description"]
    return schemas


_OPTIONS = _option_schemas()
_FILES = {"type": "array", "items": _BINARY, "minItems": 1, "description": "Image files."}
_IMAGES = {"type": "array", "items": {"type": "string"}, "minItems": 1, "description": "Files in base64."}

NO_KEY: Json = {"security": []}
PREDICT_REPLIES = errors(*_ERRORS)
PREDICT: Json = {
    "parameters": [
        {"name": name, "in": "query", "description": schema["description"], "schema": schema}
        for name, schema in _OPTIONS.items()
    ],
    "requestBody": {
        "required": True,
        "content": {
            # First, since Swagger UI fills a form's file with the word "string".
            "application/json": {
                "schema": {
                    "type": "object",
                    "properties": {"images": _IMAGES, **_OPTIONS},
                    "required": ["images"],
                    "additionalProperties": False,
                },
            },
            "multipart/form-data": {
                "schema": {"type": "object", "properties": {"file": _FILES}, "required": ["file"]}
            },
            "application/octet-stream": {"schema": _BINARY},
        },
    },
}
INFER_REPLIES = errors(*_ERRORS) | {200: {"content": {"application/octet-stream": {"schema": _BINARY}}}}
