"""What a part can find, and how it reads."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    what: str
    error: float
    bound: float

    @property
    def failed(self) -> bool:
        return not self.error <= self.bound  # NaN fails too

    def __str__(self) -> str:
        return f"{'FAILED' if self.failed else 'ok':8}{self.what}: {self.error:.2g} (at most {self.bound:g})"


@dataclass(frozen=True)
class Skipped:
    what: str
    why: str

    def __str__(self) -> str:
        return f"skipped {self.what}: {self.why}"


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[Sequence[str]]  # the first names the columns

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        return "\n".join([self.title, *("  " + "   ".join(map(str.rjust, row, widths)) for row in self.rows)])


Finding = Comparison | Skipped | Table
