"""Whisper: hears a request's audio for a thinker that reads only text."""

from triton_omni.protocol.kinds import Kind
from triton_omni.protocol.messages import Struct


class ListenerParams(Struct, frozen=True):
    language: str | None = None  # a code or an English name; detected if left out


KINDS: dict[str, Kind] = {
    "listener": Kind(
        module=f"{__name__}.entry",
        params=ListenerParams,
        gives=frozenset({"transcript"}),
        inputs=frozenset({"audio"}),
        early=frozenset({"audio"}),
    )
}
