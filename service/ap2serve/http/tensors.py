"""Messages of the Open Inference Protocol, in JSON or with the binary tensor extension."""

import difflib
import math
import re
import struct
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, JsonValue, StrictInt, model_validator

from ap2serve.errors import ImageError
from ap2serve.http.encodings import decode_base64, parse_json_object, validated
from ap2serve.http.errors import RequestError
from ap2serve.inference.options import Options
from ap2serve.inference.task import Task
from ap2serve.serving.admission import check_image_count
from ap2serve.serving.decoding import Upload
from ap2serve.tables.cells import read_rows
from ap2serve.tables.columns import Column
from ap2serve.text import counted, quoted

HEADER_LENGTH = "Inference-Header-Content-Length"
MAX_JSON_VALUES = 2_000_000

_LENGTH = struct.Struct("<I")
_Count = Annotated[StrictInt, Field(ge=0, lt=2**53)]
_DATATYPES = {"f": ("FP32", "<f4"), "i": ("INT64", "<i8"), "b": ("BOOL", "?")}
_MAX_PARAMETERS = 100
# What Triton's, KServe's and MLServer's clients add, and what gateways name a model by. None changes an answer.
_STANDARD = re.compile(r"timeout|priority|sequence_\w+|content_type|headers|model_(name|version)|triton_\w+")
# Passing over one of these would give another reply than the client expects.
_EXTENSIONS = (
    "binary_data",
    "binary_data_output",
    "binary_data_size",
    "classification",
    "shared_memory_region",
)


class _Message(BaseModel):
    model_config = ConfigDict(extra="forbid")


def meant_for_us(parameter: str) -> bool:
    """The protocol's parameters are open, so only one that is or resembles ours can be a mistake."""
    name = parameter[:40].strip().lower()
    known = (*Options.model_fields, *_EXTENSIONS)
    return name in known or (
        not _STANDARD.fullmatch(name) and bool(difflib.get_close_matches(name, known, 1, 0.72))
    )


class _TensorParameters(BaseModel):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _others_mean_nothing_here(self) -> Self:
        if len(others := self.model_extra or {}) > _MAX_PARAMETERS:
            raise ValueError(f"a tensor takes at most {_MAX_PARAMETERS} parameters")
        for name in filter(meant_for_us, others):
            raise ValueError(
                f"{quoted(name)} is not supported here. Options go in the request's own parameters"
            )
        return self


class InputParameters(_TensorParameters):
    binary_data_size: _Count | None = None


class InputTensor(_Message):
    name: Literal["image", "input"] = Field(
        description="`image`: encoded files. `input`: preprocessed images, or a regression model's rows."
    )
    shape: list[_Count] = Field(min_length=1, max_length=4)
    datatype: Literal["BYTES", "FP32"]
    parameters: InputParameters | None = None
    data: list[Any] | None = Field(
        None, description="Base64 strings, numbers, or the cells of rows, flat or nested."
    )


class OutputParameters(_TensorParameters):
    binary_data: bool | None = None


class RequestedOutput(_Message):
    name: str
    parameters: OutputParameters | None = None


class InferenceRequest(_Message):
    id: str | None = Field(None, max_length=1024)
    model_name: str | None = Field(None, description="KServe's client sends it. The path decides.")
    model_version: str | None = Field(None, description="The path decides.")
    parameters: dict[str, Any] | None = Field(
        None,
        max_length=_MAX_PARAMETERS,
        description="The options of `/predict`. Unrelated names are passed over.",
    )
    inputs: list[InputTensor] = Field(min_length=1, max_length=1)
    outputs: list[RequestedOutput] | None = Field(None, max_length=256)


class OutputTensor(BaseModel):
    name: str
    shape: list[int]
    datatype: str
    parameters: InputParameters | None = None
    data: list[float | bool | str] | None = None


class InferenceResponse(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    parameters: dict[str, JsonValue]
    outputs: list[OutputTensor]


def parse_request(
    body: bytes, header_length: str | None, task: Task, max_images: int
) -> tuple[InferenceRequest, list[Upload] | NDArray[np.float32]]:
    if header_length and not (header_length.isdecimal() and int(header_length[:20]) <= len(body)):
        raise RequestError(f"{HEADER_LENGTH} must be a number of bytes within the body's {len(body)}.")
    split = int(header_length[:20]) if header_length else len(body)
    fields = parse_json_object(body[:split], MAX_JSON_VALUES, "Send the tensor as binary data.")
    request = validated(InferenceRequest, fields)
    tensor, binary = request.inputs[0], memoryview(body)[split:]
    declared = tensor.parameters.binary_data_size if tensor.parameters else None
    if (declared is None) == (tensor.data is None):
        raise RequestError(f"The input {tensor.name} needs either `data` or `binary_data_size`, not both.")
    if (declared or 0) != len(binary):
        found = counted(len(binary), "byte follows", "bytes follow")
        raise RequestError(f"binary_data_size is {declared or 0}, but {found} the JSON.")
    check_image_count(tensor.shape[0], max_images, task.reads)
    if tensor.name == "image":
        return request, _files(tensor, binary)
    if task.reads == "row":
        return request, _rows(tensor, binary, task.manifest.inputs)
    return request, _pixels(tensor, binary, task.input_shape)


def _files(tensor: InputTensor, binary: memoryview) -> list[Upload]:
    count = tensor.shape[0]
    if tensor.datatype != "BYTES" or tensor.shape[1:] not in ([], [1]):
        raise RequestError(
            f"image must be BYTES of shape [N], not {tensor.datatype} of shape {tensor.shape}."
        )
    if tensor.data is not None:
        if len(tensor.data) != count:
            raise RequestError(f"image has shape {tensor.shape}, but {counted(len(tensor.data), 'element')}.")
        texts = (item[0] if isinstance(item, list) and len(item) == 1 else item for item in tensor.data)
        return [Upload(f"image-{i}", decode_base64(text, f"image-{i}", i)) for i, text in enumerate(texts)]
    return [Upload(f"image-{i}", content) for i, content in enumerate(_elements(binary, count))]


def _elements(binary: memoryview, count: int) -> list[bytes]:
    elements: list[bytes] = []
    end = 0
    while len(elements) < count and end + _LENGTH.size <= len(binary):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(binary, end)[0]
        elements.append(bytes(binary[start:end]))
    if len(elements) != count or end != len(binary):
        raise RequestError(
            f"The binary data is not {counted(count, 'element')}, each a 4-byte length and its bytes."
        )
    return elements


def _rows(tensor: InputTensor, binary: memoryview, columns: Sequence[Column]) -> NDArray[np.float32]:
    if tensor.shape[1:] != [len(columns)]:
        raise RequestError(f"input must be FP32 or BYTES of shape [N, {len(columns)}], not {tensor.shape}.")
    if not tensor.shape[0]:
        raise ImageError("input has no rows. Send at least one.", code="no_images")
    if tensor.datatype == "FP32":
        advice = " Send rows that have text or True and False as BYTES."
        return read_rows(_floats(tensor, binary, {type(None)}, advice), columns).astype(np.float32)
    count = math.prod(tensor.shape)
    cells = _elements(binary, count) if tensor.data is None else _flat(tensor.data)
    if len(cells) != count or not {list, dict}.isdisjoint(map(type, cells)):
        raise RequestError(f"input must hold {counted(count, 'cell')}, to fill its shape.")
    return read_rows(np.array(cells, object).reshape(tensor.shape), columns).astype(np.float32)


def _pixels(tensor: InputTensor, binary: memoryview, input_shape: tuple[int, ...]) -> NDArray[np.float32]:
    if tensor.datatype != "FP32" or tuple(tensor.shape[1:]) != input_shape:
        wanted = ", ".join(map(str, input_shape))
        raise RequestError(
            f"input must be FP32 of shape [N, {wanted}], not {tensor.datatype} {tensor.shape}."
        )
    floats = _floats(tensor, binary)
    finite = np.isfinite(floats).all(axis=tuple(range(1, floats.ndim)))
    if not finite.all():
        index = int(finite.argmin())
        raise ImageError(f"Row {index} of input holds NaN or infinity.", code="invalid_input", index=index)
    return floats


def _floats(
    tensor: InputTensor, binary: memoryview, also: Iterable[type] = (), advice: str = ""
) -> NDArray[np.float32]:
    try:
        data = _flat(tensor.data or [])
        # Checked before numpy sees them, since it would read text as numbers.
        if not set(map(type, data)) <= {int, float, *also}:
            raise ValueError("not all numbers")
        values = np.frombuffer(binary, "<f4") if tensor.data is None else np.array(data, np.float64)
        with np.errstate(over="ignore"):
            return values.reshape(tensor.shape).astype(np.float32)
    except (ValueError, OverflowError):
        count = math.prod(tensor.shape)
        raise RequestError(
            f"input must hold {counted(count, 'number')}, to fill its shape.{advice}"
        ) from None


def _flat(data: list[Any]) -> list[Any]:
    while data and all(isinstance(item, list) for item in data):
        data = [inner for item in data for inner in item]
    return data


def write_output(name: str, values: NDArray[Any] | list[str], binary: bool) -> tuple[dict[str, Any], bytes]:
    """An output's JSON entry, and the bytes that go after the JSON."""
    if isinstance(values, list):
        entry: dict[str, Any] = {"name": name, "shape": [len(values)], "datatype": "BYTES"}
        if not binary:
            return entry | {"data": values}, b""
        content = b"".join(_LENGTH.pack(len(text)) + text for text in map(str.encode, values))
    else:
        datatype, layout = _DATATYPES[values.dtype.kind]
        entry = {"name": name, "shape": values.shape, "datatype": datatype}
        if not binary:
            return entry | {"data": values.ravel().tolist()}, b""
        content = values.astype(layout).tobytes()
    return entry | {"parameters": {"binary_data_size": len(content)}}, content
