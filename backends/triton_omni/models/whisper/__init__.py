"""Whisper: hears a request's audio for a thinker that reads only text."""

from triton_omni.models.whisper.languages import language_code
from triton_omni.protocol.kinds import Kind
from triton_omni.protocol.messages import Struct


class ListenerParams(Struct, frozen=True):
    language: str | None = None  # a code or an English name; detected if left out

    def __post_init__(self) -> None:
        if self.language is not None:
            language_code(self.language)


KINDS: dict[str, Kind] = {
    "listener": Kind(
        module=f"{__name__}.entry",
        params=ListenerParams,
        gives=frozenset({"transcript"}),
        inputs=frozenset({"audio"}),
        early=frozenset({"audio"}),
    )
}
