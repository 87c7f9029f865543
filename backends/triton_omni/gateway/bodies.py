"""From a request's body to its checked parameters."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, TypeVar

import msgspec
from fastapi import Request
from starlette.datastructures import UploadFile

from triton_omni.gateway.errors import ApiError

Stages = dict[str, dict[str, Any]]


class Strict(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Body(Strict, kw_only=True):
    # OpenAI's parameters that are not supported, each with the values at which it changes nothing.
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    # Those that say nothing about the result, at any value.
    ignored: ClassVar[tuple[str, ...]] = ("user", "safety_identifier")

    model: str | None = None
    stages: Stages = msgspec.field(default_factory=dict)


B = TypeVar("B", bound=Body)


async def read_json(request: Request, into: type[B]) -> B:
    return _checked(_decoded("the body", await request.body(), dict[str, Any]), into, strict=True)


async def read_form(request: Request, into: type[B], files: Collection[str]) -> B:
    """Each of `files` becomes a list of contents. `stages` and `loras` hold JSON."""
    if not is_form(request):
        raise ApiError(400, "the body must be multipart/form-data")
    fields: dict[str, Any] = {}
    async with request.form() as form:
        for key, value in form.multi_items():
            name = key.removesuffix("[]")
            if isinstance(value, UploadFile):
                fields.setdefault(name, [])
                if name in files:
                    fields[name].append(await value.read())
            elif name in files:
                raise ApiError(400, f"{name} must be an uploaded file, as in curl's -F {name}=@PATH", name)
            else:
                fields[name] = _decoded(name, value, Any) if name in ("stages", "loras") else value
    return _checked(fields, into, strict=False)


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


def with_stage(stages: Stages, name: str, **parameters: Any) -> Stages:
    """What the request says under `stages` wins."""
    given = {key: value for key, value in parameters.items() if value is not None}
    return stages | {name: given | stages.get(name, {})}


def _decoded(what: str, text: bytes | str, into: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=into)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ApiError(400, f"{what} is not the JSON that it should be ({error})") from None


def _checked(fields: dict[str, Any], into: type[B], strict: bool) -> B:
    fields = {key: value for key, value in fields.items() if value is not None and key not in into.ignored}
    for key in [key for key in fields if key not in into.__struct_fields__]:
        if key not in into.neutral:
            key = key[:80]
            nearest = difflib.get_close_matches(key, into.__struct_fields__, n=1)
            hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
            raise ApiError(400, f"the parameter {key!r} is not supported{hint}", key, "unknown_parameter")
        if fields.pop(key) not in (allowed := into.neutral[key]):
            way_out = f", or set it to {msgspec.json.encode(allowed[0]).decode()}" if allowed else ""
            raise ApiError(
                400, f"{key} is not supported; leave it out{way_out}", key, "unsupported_parameter"
            )
    try:
        return msgspec.convert(fields, into, strict=strict)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        if not place and (missing := re.search(r"missing required field `(\w+)`", problem)):
            raise ApiError(
                400, f"{missing[1]} is required", missing[1], "missing_required_parameter"
            ) from None
        place = place.rstrip("`")
        raise ApiError(400, f"{place}: {problem[:200]}", place, "invalid_value") from None


def one_of(name: str, value: str, known: Collection[str]) -> None:
    if value not in known:
        raise ApiError(
            400, f"{name} must be one of {', '.join(known)}, not {value[:80]!r}", name, "invalid_value"
        )
