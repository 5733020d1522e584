"""The parts of a multipart body, in memory: nothing that a client sends is written to disk."""

from typing import NamedTuple

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from ap2serve.errors import LimitError
from ap2serve.http.errors import RequestError


class Part(NamedTuple):
    field: str
    filename: str | None
    data: bytes


def parse_form(body: bytes, boundary: bytes, max_parts: int) -> list[Part]:
    collector = _Collector(max_parts)
    try:
        MultipartParser(
            boundary,
            {
                "on_header_field": collector.on_header_name,
                "on_header_value": collector.on_header_value,
                "on_header_end": collector.on_header_end,
                "on_part_data": collector.on_data,
                "on_part_end": collector.on_part_end,
                "on_end": collector.on_end,
            },
        ).write(body)
    except FormParserError as error:
        raise RequestError(f"The multipart body is malformed: {error}.", code="invalid_form") from None
    if not collector.ended:
        raise RequestError("The multipart body ends before its closing boundary.", code="invalid_form")
    return collector.parts


class _Collector:
    def __init__(self, max_parts: int) -> None:
        self.parts: list[Part] = []
        self.ended = False
        self._max_parts = max_parts
        self._name = self._value = self._disposition = b""
        self._data = bytearray()

    def on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._name += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def on_header_end(self) -> None:
        if self._name.lower() == b"content-disposition":
            self._disposition = self._value
        self._name = self._value = b""

    def on_data(self, data: bytes, start: int, end: int) -> None:
        self._data += memoryview(data)[start:end]

    def on_part_end(self) -> None:
        if len(self.parts) == self._max_parts:
            raise LimitError(
                f"The form has more than {self._max_parts} parts. Split it, or raise --max-images.",
                code="too_many_images",
            )
        names = {
            key: value.decode(errors="replace")
            for key, value in parse_options_header(self._disposition)[1].items()
        }
        self.parts.append(Part(names.get(b"name", ""), names.get(b"filename"), bytes(self._data)))
        self._disposition, self._data = b"", bytearray()

    def on_end(self) -> None:
        self.ended = True
