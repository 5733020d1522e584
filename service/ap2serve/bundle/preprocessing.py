"""From a decoded picture to the network's input. Training and serving both go through here."""

from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveFloat, PositiveInt, model_validator

from ap2serve.bundle.resampling import resized_part

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]

# Beyond this, resizing a thin strip whole would take far more memory than the crop that is kept.
_MAX_RESIZED_TO_CROP_RATIO = 64


class Extent(NamedTuple):
    """Where a picture lies among pixels that were decoded at a fraction of its size, in those pixels."""

    left: float
    top: float
    width: float
    height: float


class Preprocessing(BaseModel):
    """With `resize`, torchvision's `Resize` then `CenterCrop`; without, a stretch to the input's size.

    With `pad`, the whole picture keeps its proportions, and the colour `mean` fills the rest of the input.
    Without `antialias`, albumentations' `SmallestMaxSize` or `Resize` and its `CenterCrop`, which use OpenCV.
    `background` shows through transparency. With None, alpha is dropped, as Pillow's `convert("RGB")` does.
    `white_level` is the level that is white in pictures of more than 8 bits; by default, the highest possible.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    input_shape: tuple[Literal[1, 3], PositiveInt, PositiveInt]
    mean: tuple[FiniteFloat, ...]
    std: tuple[PositiveFloat, ...]
    resize: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    pad: bool = False
    interpolation: Interpolation = "bilinear"
    channel_order: Literal["rgb", "bgr"] = "rgb"
    background: tuple[int, int, int] | None = (0, 0, 0)
    crop_rounding: Literal["nearest", "down"] = "nearest"  # of an odd margin: torchvision's, or transformers'
    antialias: bool = True
    white_level: Annotated[int, Field(gt=0, lt=2**32)] | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        channels, height, width = self.input_shape
        if not len(self.mean) == len(self.std) == channels:
            raise ValueError(f"mean and std need one value for each channel, and the input has {channels}")
        resized = (self.resize, self.resize) if isinstance(self.resize, int) else self.resize
        if resized and (resized[0] < height or resized[1] < width):
            raise ValueError(f"resize {self.resize} is smaller than the {height}×{width} crop")
        if resized and self.pad:
            raise ValueError("pad keeps the whole picture, so it takes no resize")
        if not all(0 <= level <= 255 for level in self.background or ()):
            raise ValueError("background takes red, green and blue from 0 to 255")
        return self

    def pixels(self, image: Image.Image, extent: Extent | None = None) -> NDArray[np.uint8]:
        """What the model sees of an opaque `L` or `RGB` picture, as (channels, height, width)."""
        mode = "L" if self.input_shape[0] == 1 else "RGB"
        if image.mode == "RGB" and mode == "L":
            image = image.convert("L")
        if self.pad:
            return self._padded(image, extent)
        fitted = np.asarray(self._fit(image, extent).convert(mode))
        return fitted[None] if mode == "L" else fitted.transpose(2, 0, 1)

    def normalise(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """The network's input for the `pixels` of one picture, or of a stack of them."""
        if self.channel_order == "bgr":
            pixels = pixels[..., ::-1, :, :]
        mean = np.array(self.mean, np.float32)[:, None, None]
        std = np.array(self.std, np.float32)[:, None, None]
        levels = pixels.astype(np.float32, order="C") / np.float32(255)
        return np.asarray((levels - mean) / std, np.float32)

    def _padded(self, image: Image.Image, extent: Extent | None) -> NDArray[np.uint8]:
        channels, height, width = self.input_shape
        whole = extent or Extent(0, 0, *image.size)
        scale = min(height / whole.height, width / whole.width)
        rows, columns = (max(round(side * scale), 1) for side in (whole.height, whole.width))
        stretching = self.model_copy(update={"pad": False, "input_shape": (channels, rows, columns)})
        levels = np.rint(255 * np.clip(self.mean, 0, 1))[:: -1 if self.channel_order == "bgr" else 1]
        pixels = np.full(self.input_shape, levels[:, None, None], np.uint8)
        top, left = (height - rows) // 2, (width - columns) // 2
        pixels[:, top : top + rows, left : left + columns] = stretching.pixels(image, extent)
        return pixels

    def _fit(self, image: Image.Image, extent: Extent | None) -> Image.Image:
        _, height, width = self.input_shape
        whole = extent or Extent(0, 0, *image.size)
        full_width, full_height = self._resized_size(whole.width, whole.height)
        rounded = round if self.antialias and self.crop_rounding == "nearest" else int
        left, top = rounded((full_width - width) / 2), rounded((full_height - height) / 2)
        if not self.antialias:
            kept = range(top, top + height), range(left, left + width)
            part = resized_part(np.asarray(image), full_height, full_width, *kept, self.interpolation)
            return Image.fromarray(part)
        resample = Image.Resampling[self.interpolation.upper()]
        if extent is None and full_width * full_height <= _MAX_RESIZED_TO_CROP_RATIO * width * height:
            resized = image.resize((full_width, full_height), resample)
            return resized.crop((left, top, left + width, top + height))
        x_scale, y_scale = whole.width / full_width, whole.height / full_height
        x, y = whole.left + left * x_scale, whole.top + top * y_scale
        right, bottom = min(x + width * x_scale, image.width), min(y + height * y_scale, image.height)
        return image.resize((width, height), resample, box=(x, y, right, bottom))

    def _resized_size(self, width: float, height: float) -> tuple[int, int]:
        if self.resize is None:
            return self.input_shape[2], self.input_shape[1]
        if not isinstance(self.resize, int):
            return self.resize[1], self.resize[0]
        short, long = sorted((width, height))
        longer = int(self.resize * long / short) if self.antialias else round(long * (self.resize / short))
        return (self.resize, longer) if width <= height else (longer, self.resize)
