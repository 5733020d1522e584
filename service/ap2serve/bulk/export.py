"""The single file that is made from a job's parts. People edit it, so it is replaced only as we left it."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ap2serve.bulk.output import Output
from ap2serve.bulk.storage import Location
from ap2serve.bundle.staging import not_ours

_RECEIPT = re.compile("_wrote-[0-9a-f]{64}")


@dataclass(frozen=True)
class Export:
    target: Location
    output: Output
    text: Callable[[], Iterator[bytes]]  # of the parts as they are now

    def check_replaceable(self) -> None:
        """Its checksum has a receipt among the parts, or else they must give it byte for byte."""
        if not self.target.exists():
            return
        found = _checksum(self.target.chunks())
        if found == _checksum([]) or self._receipt(found).exists():
            return
        if not self.output.parts() or found != _checksum(self.text()):
            raise not_ours(self.target)
        self._receipt(found).write([])

    def write(self) -> None:
        digest = hashlib.sha256()

        def checked_text() -> Iterator[bytes]:
            for chunk in self.text():
                digest.update(chunk)
                yield chunk
            self.check_replaceable()  # again, since a job can take days
            self._receipt(digest.hexdigest()).write([])

        self.target.write(checked_text(), drafts=self.output.folder)
        for name in self.output.folder.sizes():
            if _RECEIPT.fullmatch(name) and not name.endswith(digest.hexdigest()):
                (self.output.folder / name).delete()

    def _receipt(self, checksum: str) -> Location:
        return self.output.folder / f"_wrote-{checksum}"


def _checksum(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()
