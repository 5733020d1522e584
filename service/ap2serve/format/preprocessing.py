"""From a decoded picture to the network's input. Training and serving both go through here."""

from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, ConfigDict, FiniteFloat, PositiveFloat, PositiveInt, model_validator

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]

# Beyond this, resizing a thin strip whole would take far more memory than the crop that is kept.
_MAX_RESIZED_TO_CROP_RATIO = 64


class Preprocessing(BaseModel):
    """With `resize`, torchvision's `Resize` then `CenterCrop`; without, a stretch to the input's size."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    input_shape: tuple[Literal[1, 3], PositiveInt, PositiveInt]
    mean: tuple[FiniteFloat, ...]
    std: tuple[PositiveFloat, ...]
    resize: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    interpolation: Interpolation = "bilinear"
    channel_order: Literal["rgb", "bgr"] = "rgb"
    background: tuple[int, int, int] = (0, 0, 0)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        channels, height, width = self.input_shape
        if not len(self.mean) == len(self.std) == channels:
            raise ValueError(f"mean and std need one value for each of the {channels} channels")
        resized = (self.resize, self.resize) if isinstance(self.resize, int) else self.resize
        if resized and (resized[0] < height or resized[1] < width):
            raise ValueError(f"resize {self.resize} is smaller than the {height}×{width} crop")
        if not all(0 <= level <= 255 for level in self.background):
            raise ValueError("background takes red, green and blue from 0 to 255")
        return self

    def pixels(self, image: Image.Image) -> NDArray[np.uint8]:
        """What the model sees of an opaque `L` or `RGB` picture, as (channels, height, width)."""
        mode = "L" if self.input_shape[0] == 1 else "RGB"
        if image.mode == "RGB" and mode == "L":
            image = image.convert("L")
        fitted = np.asarray(self._fit(image).convert(mode))
        return fitted[None] if mode == "L" else fitted.transpose(2, 0, 1)

    def normalise(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """The network's input for the `pixels` of one picture, or of a stack of them."""
        if self.channel_order == "bgr":
            pixels = pixels[..., ::-1, :, :]
        mean = np.array(self.mean, np.float32)[:, None, None]
        std = np.array(self.std, np.float32)[:, None, None]
        levels = pixels.astype(np.float32, order="C") / np.float32(255)
        return np.asarray((levels - mean) / std, np.float32)

    def _fit(self, image: Image.Image) -> Image.Image:
        _, height, width = self.input_shape
        resample = Image.Resampling[self.interpolation.upper()]
        full_width, full_height = self._resized_size(*image.size)
        left, top = round((full_width - width) / 2), round((full_height - height) / 2)
        if full_width * full_height <= _MAX_RESIZED_TO_CROP_RATIO * width * height:
            resized = image.resize((full_width, full_height), resample)
            return resized.crop((left, top, left + width, top + height))
        x_scale, y_scale = image.width / full_width, image.height / full_height
        right = min((left + width) * x_scale, image.width)
        bottom = min((top + height) * y_scale, image.height)
        return image.resize((width, height), resample, box=(left * x_scale, top * y_scale, right, bottom))

    def _resized_size(self, width: int, height: int) -> tuple[int, int]:
        if self.resize is None:
            return self.input_shape[2], self.input_shape[1]
        if not isinstance(self.resize, int):
            return self.resize[1], self.resize[0]
        if width <= height:
            return self.resize, int(self.resize * height / width)
        return int(self.resize * width / height), self.resize
