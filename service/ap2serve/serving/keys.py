"""API keys: reading them, and checking a client's. No message ever repeats one."""

import re
from hashlib import sha256
from hmac import compare_digest
from pathlib import Path

from ap2serve.errors import OptionError

_KEY = re.compile(r"[!-~]+")
_COMMENT = re.compile(r"(^|\s)#.*")


def admits(keys: tuple[str, ...], given: bytes) -> bool:
    # Digests have one length, and all are compared, so the time taken says nothing about any key.
    return sum(compare_digest(sha256(given).digest(), sha256(key.encode()).digest()) for key in keys) > 0


def read_keys(given: tuple[str, ...], file: Path | None) -> tuple[str, ...]:
    """Whatever is not plainly a key is an error: it would let in anyone who guessed the word."""
    keys = []
    if given:
        words = [word.strip() for line in _lines("\n".join(given)) for word in line.split(",")]
        keys += _checked("--api-key or AP2_API_KEY", "Entry", words, "Separate keys with commas.")
    if file is not None:
        try:
            text = file.read_text("utf-8-sig", errors="replace")
        except OSError as error:
            raise OptionError(f"The key file {file} cannot be read: {error.strerror}.") from error
        advice = "Write one key a line, in UTF-8, and begin a comment with a space and #."
        keys += _checked(str(file), "Line", _lines(text), advice)
    return tuple(keys)


def _lines(text: str) -> list[str]:
    return [_COMMENT.sub("", line).strip() for line in text.split("\n")]


def _checked(source: str, part: str, words: list[str], advice: str) -> list[str]:
    for number, word in enumerate(words, 1):
        if word and ("," in word or not _KEY.fullmatch(word)):
            rule = "A key is printable ASCII with no space or comma."
            raise OptionError(f"{part} {number} of {source} is not one key. {rule} {advice}")
    if not any(words):
        raise OptionError(f"{source} holds no key. Give one, or leave the option out.")
    return [word for word in words if word]
