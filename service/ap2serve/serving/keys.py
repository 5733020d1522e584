"""API keys."""

from hashlib import sha256
from hmac import compare_digest


def admits(keys: tuple[str, ...], given: bytes) -> bool:
    # Digests have one length, and all are compared, so the time taken says nothing about any key.
    return sum(compare_digest(sha256(given).digest(), sha256(key.encode()).digest()) for key in keys) > 0
