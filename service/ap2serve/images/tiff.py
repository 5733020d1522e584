"""TIFF files. Pillow decodes the layouts that it gets right, and tifffile the others."""

import importlib.util
import math
import re
import zlib
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, PREDICTOR, SAMPLEFORMAT, TiffFile, TiffPage

from ap2serve.errors import ImageError, LimitError, install_command
from ap2serve.images.doubts import Decoding
from ap2serve.images.tiff_colour import GREYS, check_colours, in_eight_bits, tag_name, unsupported

_BYTES_A_PIXEL = 4  # that Pillow holds, so that the limit on pixels is also one on memory
_LEAST_PAGE_BYTES = 64
_DEFLATE = (COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE)
# Unlike JPEG 2000 and other picture codecs, these cannot ask for more memory than the header announced.
_STREAMS = (COMPRESSION.NONE, *_DEFLATE, *(COMPRESSION[name] for name in ("LZW", "PACKBITS", "LZMA", "ZSTD")))
_PILLOWS_OWN = tuple(COMPRESSION[name] for name in ("CCITTRLE", "CCITTFAX3", "CCITTFAX4", "OJPEG", "JPEG"))


class Tiff:
    """The header of a file's first picture, which may have a page for each channel."""

    format = "TIFF"

    def __init__(self, file: IO[bytes], name: str, max_megapixels: float) -> None:
        self._file, self._name, self._max_pixels = file, name, max_megapixels * 1e6
        # These three kinds would have all their pages read at once.
        self._tiff = TiffFile(file, name="picture", is_lsm=False, is_ndpi=False, is_scanimage=False)
        self._page = page = self._tiff.pages.first
        self.size = self.width, self.height = int(page.imagewidth), int(page.imagelength)
        self._channels, self._stride = _channel_pages(page)
        level_bytes = 1 if page.dtype is None else page.dtype.itemsize
        levels = max(self._channels * math.prod(page.shaped), math.prod(page.chunks))  # a tile may overhang
        self.pixels_held = max(self.width * self.height, levels * level_bytes // _BYTES_A_PIXEL)

    @property
    def bits(self) -> int:
        return int(np.max(self._page.bitspersample))

    @property
    def is_animated(self) -> bool:
        """Pillow's word for having further pictures. A thumbnail, a mask or a level of a pyramid is none."""
        try:
            other = self._tiff.pages[self._channels].aspage()
        except IndexError:
            return self._page.imagedepth > 1
        return not other.is_mask and 2 * other.imagewidth * other.imagelength > self.width * self.height

    def picture(self, decoding: Decoding) -> Image.Image:
        """Either one that Pillow has yet to load, or one of 8 bits."""
        check_colours(self._page, self._channels, self._name)
        if self._suits_pillow(decoding.preprocessing.white_level):
            try:
                return Image.open(self._file, formats=["TIFF"])
            except UnidentifiedImageError:  # its table lacks this mix of depth, byte order and bands
                pass
        if self.pixels_held > self._max_pixels:
            raise LimitError(
                f"{self._name} unpacks to {self.pixels_held * _BYTES_A_PIXEL / 1e6:.4g} MB; the limit is "
                f"{_BYTES_A_PIXEL} MB for each of --max-megapixels. Resize it, or raise that.",
                code="image_too_large",
            )
        return in_eight_bits(self._samples(), self._page, decoding)

    def close(self) -> None:
        self._tiff.close()

    def _suits_pillow(self, white_level: int | None) -> bool:
        page = self._page
        if self._channels > 1 or page.imagedepth > 1 or page.compression not in _STREAMS + _PILLOWS_OWN:
            return False
        if self._tiff.is_bigtiff and self._tiff.byteorder == ">":
            return False
        if page.compression in _PILLOWS_OWN and self.bits <= 8:
            return True
        planar, unpacked = page.planarconfig != PLANARCONFIG.CONTIG, page.compression == COMPRESSION.NONE
        if planar and (unpacked or page.extrasamples or page.photometric == PHOTOMETRIC.CIELAB):
            return False
        if page.photometric == PHOTOMETRIC.YCBCR and unpacked:
            return False
        if page.sampleformat == SAMPLEFORMAT.IEEEFP:
            return self._tiff.byteorder == "<" and page.photometric == PHOTOMETRIC.MINISBLACK
        if page.sampleformat != SAMPLEFORMAT.UINT or self.bits > 16:
            return False
        # Of deep colour, Pillow keeps only the high byte.
        return (
            self.bits <= 8 or white_level is None or (page.samplesperpixel == 1 and page.photometric in GREYS)
        )

    def _samples(self) -> NDArray[Any]:
        """(height, width, samples), with the channels' pages as samples."""
        if self._channels == 1:
            return self._read(self._page)
        if self._channels * self._stride * _LEAST_PAGE_BYTES > self._tiff.filehandle.size:
            raise EOFError("its description names more pages than it holds")
        stack = np.zeros((self.height, self.width, 3), self._page.dtype)
        for channel in range(self._channels):
            page = self._tiff.pages[channel * self._stride].aspage()
            if page.hash != self._page.hash:
                raise unsupported(self._name, "channels that differ in size or type")
            stack[..., channel] = self._read(page)[..., 0]
        return stack

    def _read(self, page: TiffPage) -> NDArray[Any]:
        segments = list(zip(page.dataoffsets, page.databytecounts, strict=True))
        self._check_decodable(page)
        if len(segments) < math.prod(page.chunked) or sum(page.databytecounts) > self._tiff.filehandle.size:
            raise EOFError("some of its pixels are missing")
        if not all(offset and count for offset, count in segments):  # tifffile would pad them
            raise unsupported(self._name, "strips or tiles with no data")
        if page.compression in _DEFLATE and not _has_codecs():
            self._check_inflated_sizes(page, segments)
        planes = page.asarray(squeeze=False, maxworkers=1, buffersize=1 << 24)[:, 0]
        return planes[0] if len(planes) == 1 else planes[..., 0].transpose(1, 2, 0)

    def _check_decodable(self, page: TiffPage) -> None:
        compression = f"{tag_name(page.compression)} compression"
        if page.dtype is None or page.dtype.kind == "c" or not isinstance(page.bitspersample, int):
            raise unsupported(self._name, f"{page.bitspersample}-bit {tag_name(page.sampleformat)} samples")
        if self.bits == 1 and page.samplesperpixel > 1:
            raise unsupported(self._name, "several bands of one bit")
        if page.compression not in _STREAMS:
            raise unsupported(self._name, f"{self.bits}-bit pixels in {compression}")
        if page.is_subsampled:
            raise unsupported(self._name, "subsampled YCbCr colours")
        needs = {
            compression: page.compression not in (COMPRESSION.NONE, *_DEFLATE),
            "a floating-point predictor": page.predictor > PREDICTOR.HORIZONTAL,
            f"{self.bits}-bit samples": self.bits not in (1, 8, 16, 32, 64),
        }
        if not _has_codecs() and (need := next((what for what, has in needs.items() if has), None)):
            raise ImageError(
                f"{self._name} is a kind of TIFF that needs the tiff extra, for {need}. "
                f"Run {install_command('tiff')}, or save the file with Deflate or no compression.",
                code="unsupported_format",
            )

    def _check_inflated_sizes(self, page: TiffPage, segments: list[tuple[int, int]]) -> None:
        """Without imagecodecs, tifffile would inflate a strip however large it grew."""
        most = math.prod(page.chunks) * math.ceil(self.bits / 8)
        for offset, count in segments:
            self._file.seek(offset)
            if len(zlib.decompressobj().decompress(self._file.read(count), most + 1)) > most:
                raise ValueError("a strip holds more than its pixels")


def _has_codecs() -> bool:
    return importlib.util.find_spec("imagecodecs") is not None


def _channel_pages(page: TiffPage) -> tuple[int, int]:
    """How many pages hold the first picture's channels, and how far apart, in ImageJ and OME files."""
    if page.samplesperpixel > 1:
        return 1, 1
    if page.is_imagej:
        fields = dict(re.findall(r"^(\w+)=(\w+)", page.description, re.MULTILINE))
        sizes = {"C": fields.get("channels", 1), "Z": fields.get("slices", 1), "T": fields.get("frames", 1)}
        order = fields.get("order", "czt").upper()
    elif page.is_ome and (pixels := re.search(r"<(?:\w+:)?Pixels\s[^<>]*", page.description)):
        fields = dict(re.findall(r"""\s(\w+)=["'](\w+)""", pixels[0]))
        sizes = {axis: fields.get(f"Size{axis}", 1) for axis in "CZT"}
        order = fields.get("DimensionOrder", "CZT")
    else:
        return 1, 1
    faster = order.partition("C")[0]
    return max(int(sizes["C"]), 1), math.prod(max(int(sizes.get(axis, 1)), 1) for axis in faster)
