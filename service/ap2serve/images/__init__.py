"""From a picture as people save it to the pixels that a model sees."""

from ap2serve.images.formats import DEFAULT_MAX_MEGAPIXELS
from ap2serve.images.loading import ImageSource, load_picture

__all__ = ["DEFAULT_MAX_MEGAPIXELS", "ImageSource", "load_picture"]
