"""The `omni` model's inputs, as they came."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from triton_omni.protocol.errors import RequestError, Status, invalid

_MAX_NESTING = 32


@dataclass(frozen=True)
class Received:
    strings: Mapping[str, Sequence[bytes]]
    stream: bool | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def text(self, name: str, limit: int) -> str | None:
        if name not in self.strings:
            return None
        (value,) = self.strings[name]
        if len(value) > limit:
            raise too_large(name, len(value), limit)
        try:
            return value.decode()
        except UnicodeDecodeError as error:
            raise invalid(f"{name} is not UTF-8 (at byte {error.start})") from None

    def json(self, name: str, shape: Any, limit: int) -> Any:
        return parse_json(name, self.text(name, limit), shape)


def parse_json(name: str, text: str | None, shape: Any) -> Any:
    """No text gives an empty value of that shape."""
    try:
        value = msgspec.json.decode(text, type=shape) if text else shape()
    except (msgspec.DecodeError, RecursionError) as error:
        raise invalid(f"{name}: {error}") from None
    level = [value]
    for _ in range(_MAX_NESTING):
        lists = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in lists for item in items if isinstance(item, dict | list)]
    if level:  # it would overflow a stack later, in a call that it shares with other requests
        raise invalid(f"{name} is nested more than {_MAX_NESTING} deep")
    return value


def too_large(name: str, size: int, limit: int, unit: str = "bytes") -> RequestError:
    return RequestError(Status.TOO_LARGE, f"{name} has {size} {unit}; the limit is {limit}")
