"""What the engine and vLLM's worker say to each other about states."""

from typing import Any, NamedTuple

from torch import Tensor

_KEY = "triton_omni"


class Wanted(NamedTuple):
    """Rows [start, end) of the request with that name. vLLM's own id for it has a random suffix."""

    name: str
    start: int
    end: int

    @property
    def extra_args(self) -> dict[str, Any] | None:
        return {_KEY: tuple(self)} if self.start < self.end else None

    @classmethod
    def of(cls, sampling_params: Any) -> "Wanted | None":
        found = (sampling_params and sampling_params.extra_args) or {}
        return cls(*found[_KEY]) if _KEY in found else None


class Tapped(NamedTuple):
    """One step's."""

    parts: list[Wanted]
    states: Tensor  # [rows, hidden]: each part's, one after another
