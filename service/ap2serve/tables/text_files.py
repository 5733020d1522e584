"""The text of a file, in the encodings that editors and spreadsheets save."""

import codecs
import logging
import re
from pathlib import Path

import charset_normalizer

from ap2serve.errors import OptionError
from ap2serve.text import quoted

log = logging.getLogger(__name__)

ENCODING_ADVICE = "name its encoding, such as --encoding cp1251 for Cyrillic or cp932 for Shift-JIS"


def codec_name(encoding: str) -> str:
    try:
        "".encode(encoding)  # which also refuses codecs that are not for text
    except LookupError:
        raise OptionError(f"There is no encoding {encoding!r}. Use a name such as cp1251 or cp932.") from None
    return codecs.lookup(encoding).name


def read_text(path: Path, encoding: str | None = None) -> str | None:
    """None if the file is not text. `encoding` is for a file that is neither UTF-8 nor UTF-16.

    The older encodings cannot be told apart on a few short names, so only one of them is ever on offer.
    """
    offered = ["utf_8", "utf_16", codec_name(encoding or "cp1252")]
    matches = charset_normalizer.from_path(path, cp_isolation=offered, threshold=1)
    match = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
    if match is None:
        return None
    if (
        not encoding
        and match.encoding == "cp1252"
        and (word := re.search(r"\w{0,20}[^\0-\x7f][^\s,;]*", str(match)))
    ):
        said = f"{path} is not UTF-8. Read as Windows-1252, it says {quoted(word[0])}"
        log.warning("%s. If that is garbled, %s.", said, ENCODING_ADVICE)
    return str(match)
