"""From what a client sent to a request that is known to be well formed."""

import base64
import binascii
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec

from triton_omni.protocol.errors import RequestError, Status, invalid
from triton_omni.protocol.messages import Array, Media, Role, Struct, Turn
from triton_omni.protocol.params import convert, unknown

MAX_TEXT_BYTES = 2**20
MAX_AUDIO_BYTES = MAX_IMAGE_BYTES = 2**28
MAX_FILES = 64  # of each input
MAX_CHOICES = 16
_MAX_NESTING = 32
_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}


@dataclass(frozen=True)
class Received:
    """The `omni` model's inputs, as they came."""

    strings: Mapping[str, Sequence[bytes]]
    stream: bool | None = None
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def text(self, name: str) -> str | None:
        if name not in self.strings:
            return None
        (value,) = self.strings[name]
        if len(value) > MAX_TEXT_BYTES:
            raise RequestError(
                Status.TOO_LARGE, f"{name} has {len(value)} bytes; the limit is {MAX_TEXT_BYTES}"
            )
        try:
            return value.decode()
        except UnicodeDecodeError as error:
            raise invalid(f"{name} is not UTF-8 (at byte {error.start})") from None

    def json(self, name: str, shape: Any) -> Any:
        """An input that is absent or empty gives an empty value of that shape."""
        try:
            value = msgspec.json.decode(text, type=shape) if (text := self.text(name)) else shape()
        except (msgspec.DecodeError, RecursionError) as error:
            raise invalid(f"{name}: {error}") from None
        level = [value]
        for _ in range(_MAX_NESTING):
            lists = (each.values() if isinstance(each, dict) else each for each in level)
            level = [item for items in lists for item in items if isinstance(item, dict | list)]
        if level:  # it would overflow a stack later, in a call that it shares with other requests
            raise invalid(f"{name} is nested more than {_MAX_NESTING} deep")
        return value


class Options(Struct, frozen=True):
    """The flat keys that concern the whole request."""

    seed: Annotated[int, msgspec.Meta(ge=-(2**63))] | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHOICES)] = 1
    media_encoding: Literal["raw", "data_url"] = "raw"
    stream: bool = False
    exclude_input_in_output: bool = True  # Triton's vLLM clients send it; the prompt is never echoed
    stages: dict[str, dict[str, Any]] = msgspec.field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    turns: tuple[Turn, ...]  # none if the request is empty
    media: tuple[Media, ...]
    modalities: frozenset[str]
    stream: bool
    seed: int
    choices: int
    data_urls: bool
    flat: Mapping[str, Any]  # for the thinker
    stages: Mapping[str, Mapping[str, Any]]


def parse_request(received: Received, system_prompt: str | None) -> Request:
    keys = {key: value for key, value in received.parameters.items() if not key.startswith("triton_")}
    keys |= received.json("sampling_parameters", dict[str, Any])
    own = {key: value for key in Options.__struct_fields__ if (value := keys.pop(key, None)) is not None}
    try:
        options = convert(own, Options)
    except ValueError as error:
        raise invalid(f"sampling_parameters: {error}") from None

    media = (
        *_media(received, "audio", MAX_AUDIO_BYTES),
        *_media(received, "image", MAX_IMAGE_BYTES),
        *_media(received, "mask", MAX_IMAGE_BYTES),
    )
    turns = [_turn(number, message) for number, message in enumerate(received.json("messages", list[Any]), 1)]
    if (text := received.text("text_input") or "").strip() or media:
        turns.append(Turn("user", text))
    if not media and not any(turn.text.strip() for turn in turns):
        turns = []
    if system_prompt and turns and turns[0].role != "system":
        turns.insert(0, Turn("system", system_prompt))
    return Request(
        tuple(turns),
        media,
        frozenset(name.decode(errors="replace") for name in received.strings.get("modalities") or [b"text"]),
        options.stream if received.stream is None else received.stream,
        secrets.randbits(63) if options.seed is None else options.seed % 2**63,
        options.n,
        options.media_encoding == "data_url",
        keys,
        options.stages,
    )


def _turn(number: int, message: Any) -> Turn:
    where = f"messages: message {number}"
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise invalid(f"{where} must be an object with a role and content")
    if message["role"] not in _ROLES:
        raise invalid(f"{where}: {unknown('role', message['role'], _ROLES)}")
    if message.get("tool_calls"):
        raise invalid(f"{where}: tool calls are not supported")
    content = message.get("content")
    parts: list[Any] = content if isinstance(content, list) else [{"type": "text", "text": content}]
    for part in parts:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise invalid(f"{where}: its content must be a string, or a list of text parts")
    return Turn(_ROLES[message["role"]], "".join(part["text"] for part in parts))


def _media(received: Received, name: Literal["audio", "image", "mask"], limit: int) -> list[Media]:
    files = received.strings.get(name, ())
    if len(files) > MAX_FILES:
        raise RequestError(Status.TOO_LARGE, f"{name} has {len(files)} files; the limit is {MAX_FILES}")
    if (size := sum(map(len, files))) > limit:
        raise RequestError(Status.TOO_LARGE, f"{name} has {size} bytes; the limit is {limit}")
    decoded = [_file(f"{name} {number}", file) for number, file in enumerate(files, 1)]
    return [Media(name, Array("uint8", (len(file),), file)) for file in decoded]


def _file(name: str, value: bytes) -> bytes:
    """Raw bytes, base64, or a `data:` URL."""
    if url := re.match(rb"data:[^,]{0,256};base64,", value):
        value = value[url.end() :]
    elif re.match(rb"[A-Za-z]{2,8}:", value):
        raise invalid(f"{name} is a URL; the server opens none, so send the file, or a base64 data: URL")
    elif not re.fullmatch(rb"[A-Za-z0-9+/=\s]+", value):
        return value
    try:
        return base64.b64decode(b"".join(value.split()), validate=True)
    except binascii.Error as error:
        raise invalid(f"{name} is neither a file nor whole base64 ({error})") from None
