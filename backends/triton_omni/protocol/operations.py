"""The methods of `collective_rpc`, and their arguments."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta

from triton_omni.protocol.errors import invalid
from triton_omni.protocol.messages import Struct
from triton_omni.protocol.params import NoParams, convert, unknown

_Name = Annotated[str, Meta(min_length=1, max_length=4096)]


class StartProfile(Struct, frozen=True):
    seconds: Annotated[float, Meta(gt=0, le=2)] = 1.0  # of steps


class AddLora(Struct, frozen=True):
    name: _Name
    source: _Name


class RemoveLora(Struct, frozen=True):
    name: _Name


LORA_METHODS: dict[str, type[Struct]] = {
    "add_lora": AddLora,
    "remove_lora": RemoveLora,
    "list_loras": NoParams,
}
METHODS: dict[str, type[Struct]] = {
    "pause": NoParams,
    "resume": NoParams,
    "sleep": NoParams,
    "wake": NoParams,
    "start_profile": StartProfile,
    "stop_profile": NoParams,
    "reset_caches": NoParams,
    **LORA_METHODS,
}


def bind(method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of that method, checked and by name."""
    if method not in METHODS:
        raise invalid(unknown("method", method, METHODS))
    names = METHODS[method].__struct_fields__
    if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
        raise invalid(f"{method} takes {', '.join(names) or 'no arguments'}")
    try:
        checked = convert({**dict(zip(names, args, strict=False)), **kwargs}, METHODS[method])
    except ValueError as error:
        raise invalid(f"{method}: {error}") from None
    return {name: getattr(checked, name) for name in names}
