"""Names for the pages of a sequence. Equal names mean equal sequences up to there."""

import hashlib
from array import array
from collections.abc import Iterable

PAGE = 16  # tokens


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Chain:
    def __init__(self, keys: Iterable[int]) -> None:
        self.keys = array("q", keys)  # one for each row; its owner appends
        self._names: list[bytes] = []

    def names(self, rows: int) -> list[bytes]:
        """Of the whole pages within that many rows."""
        pages = min(rows, len(self.keys)) // PAGE
        for page in range(len(self._names), pages):
            content = self.keys[page * PAGE : (page + 1) * PAGE].tobytes()
            self._names.append(hashlib.sha256(b"".join(self._names[-1:]) + content).digest())
        return self._names[:pages]
