"""Pooling."""

from typing import Any

from ap2zoo.frontends.pytorch.converters.layers import pair, require_image
from ap2zoo.frontends.pytorch.converters.table import converts
from ap2zoo.frontends.pytorch.values import Step, UnsupportedError, Value


def _window(kernel_size: list[int], stride: list[int], padding: list[int], ceil_mode: bool) -> dict[str, Any]:
    sizes = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding}
    return {**{name: pair(size) for name, size in sizes.items()}, "ceil_mode": ceil_mode}


@converts("max_pool2d")
def _max_pool2d(input: Value, dilation: list[int], **window: Any) -> Step:
    require_image(input)
    if pair(dilation) != [1, 1]:
        raise UnsupportedError("with dilation")
    return Step("max_pool2d", [input], _window(**window))


@converts("avg_pool2d")
def _avg_pool2d(input: Value, count_include_pad: bool, divisor_override: int | None, **window: Any) -> Step:
    require_image(input)
    if divisor_override is not None:
        raise UnsupportedError("with divisor_override")
    return Step("avg_pool2d", [input], {**_window(**window), "count_include_pad": count_include_pad})


def _even_windows(input: Value, output_size: list[int]) -> dict[str, Any] | None:
    """The ordinary pooling that does the same, if there is one."""
    require_image(input)
    sizes = list(zip(input.shape[1:], pair(output_size), strict=True))
    kernel = [size // count for size, count in sizes]
    return None if any(size % count for size, count in sizes) else _window(kernel, kernel, [0], False)


@converts("adaptive_avg_pool2d")
def _adaptive_avg_pool2d(input: Value, output_size: list[int]) -> Step | Value:
    window = _even_windows(input, output_size)
    if window is None:
        return Step("adaptive_avg_pool2d", [input])
    return input if window["kernel_size"] == [1, 1] else _avg_pool2d(input, True, None, **window)


@converts("adaptive_max_pool2d")
def _adaptive_max_pool2d(input: Value, output_size: list[int]) -> list[Step | Value | None]:
    window = _even_windows(input, output_size)
    return [Step("max_pool2d", [input], window) if window else Step("adaptive_max_pool2d", [input]), None]
