"""The public surface as a set of facts, a line each. `python -m tests.surface` prints them."""

import ast
import dataclasses
import inspect
from pathlib import Path

import click
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

import ap2serve
import ap2zoo
from ap2serve.cli import main
from tests.serve.helpers import serving

FIXTURES = Path(__file__).parent / "fixtures"


def public_callables():
    """Functions and methods, by their dotted names."""
    for package in (ap2serve, ap2zoo):
        for name in package.__all__:
            thing, path = getattr(package, name), f"{package.__name__}.{name}"
            if not inspect.isclass(thing) or thing is ap2zoo.DataOptions:  # users call it to make one
                yield path, thing
            elif issubclass(thing, Exception):
                yield path, thing.__init__
            elif not issubclass(thing, BaseModel):
                routines = inspect.getmembers(thing, inspect.isroutine)
                yield from ((f"{path}.{key}", value) for key, value in routines if key[0] != "_")


def python_facts():
    for path, function in public_callables():
        for place, parameter in enumerate(inspect.signature(function).parameters.values()):
            where = f"python {path}({parameter.name})"
            yield f"{where} by name"
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                yield f"{where} at position {place}"
            if parameter.default is not parameter.empty:
                yield f"{where} defaults to {parameter.default!r}"
    for name in ap2serve.__all__:
        thing = getattr(ap2serve, name)
        if issubclass(thing, BaseModel):
            attributes = list(thing.model_fields)
        elif dataclasses.is_dataclass(thing):
            attributes = [field.name for field in dataclasses.fields(thing)]
        else:
            attributes = [key for key, _ in inspect.getmembers(thing, lambda v: isinstance(v, property))]
        yield from (f"python ap2serve.{name}.{attribute}" for attribute in attributes)


def command_facts():
    context = click.Context(main)
    for name in main.list_commands(context):
        command = main.get_command(context, name)
        for parameter in command.params:
            if isinstance(parameter, click.Argument):
                yield f"command {name} takes an argument"
                continue
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield f"command {name} {flag}"
            flag = parameter.opts[0]
            if parameter.envvar:
                yield f"command {name} {flag} is read from {parameter.envvar}"
            if not parameter.required:
                yield f"command {name} {flag} is optional"
            yield from (f"command {name} {flag} {word}" for word in getattr(parameter.type, "choices", ()))


def http_facts():
    with serving("--models", FIXTURES / "bundle-v1") as server:
        server.predict()
        document, exposition = server.get("/openapi.json").json(), server.get("/metrics").text
        tensors = server.get(f"/v2/models/{server.get('/models').json()['default']}").json()
    for path, operations in document["paths"].items():
        for verb, operation in operations.items():
            route = f"route {verb.upper()} {path}"
            yield route
            yield from (f"{route} takes {given['name']}" for given in operation.get("parameters", ()))
            reply = operation["responses"].get("200", {}).get("content", {}).get("application/json", {})
            yield from (f"{route} gives {field}" for field in fields(reply.get("schema", {}), document))
    for tensor in (*tensors["inputs"], *tensors["outputs"]):
        yield f"tensor {tensor['name']} {tensor['datatype']}"
    for family in text_string_to_metric_families(exposition):
        yield f"metric {family.name} {family.type}"
        yield from (f"metric {family.name} by {label}" for one in family.samples for label in one.labels)


def fields(schema, document, seen=()):
    """The dotted paths of a JSON schema's properties."""
    if reference := schema.get("$ref"):
        if reference not in seen:
            named = document["components"]["schemas"][reference.rpartition("/")[2]]
            yield from fields(named, document, (*seen, reference))
        return
    inner = (schema.get("items"), schema.get("additionalProperties"), *schema.get("anyOf", ()))
    for part in inner:
        if isinstance(part, dict):
            yield from fields(part, document, seen)
    for name, part in schema.get("properties", {}).items():
        yield name
        yield from (f"{name}.{below}" for below in fields(part, document, seen))


def error_facts():
    """Every text that the source gives as an error's `code`."""
    for package in (ap2serve, ap2zoo):
        for path in Path(package.__file__).parent.rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.keyword) and node.arg == "code":
                    value = node.value
                elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).rstrip(")").endswith(
                    "code"
                ):
                    value = node.value.elts[-1] if isinstance(node.value, ast.Tuple) else node.value
                else:
                    continue
                if isinstance(value, ast.Constant) and isinstance(value.value, str):
                    yield f"error {value.value}"


def surface():
    return {*python_facts(), *command_facts(), *http_facts(), *error_facts()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
