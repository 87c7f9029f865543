"""Messages as two byte strings: a msgpack envelope, and a payload that holds their arrays.

The orchestrator calls a stage with a `Call`. A plain one is answered at once and with no message. One
that listens is answered with all that the stage has made for that caller, as soon as there is any, or
else with none after a heartbeat's time.
"""

import hmac
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from triton_omni.protocol.errors import RequestError, Status, invalid
from triton_omni.protocol.messages import Array, FromStage, Struct, ToStage

VERSION = 1
HEARTBEAT_SECONDS = 1.0


class Packet(NamedTuple):
    message: bytes
    payload: bytes


class Call(Struct, frozen=True):
    version: int
    token: str
    caller: str  # one orchestrator's link, for as long as it lives
    messages: Sequence[ToStage] = ()
    listen: bool = False


class _Greeting(msgspec.Struct):
    """The part of a `Call` that every version shares."""

    version: int
    token: str


def encode(value: Call | Sequence[FromStage]) -> Packet:
    arrays: list[bytes | memoryview] = []
    places: dict[Array, tuple[int, int]] = {}  # a request's choices share its files
    size = 0

    def place(array: Array) -> tuple[str, tuple[int, ...], int, int]:
        nonlocal size
        if array not in places:
            arrays.append(array.data)
            start, size = size, size + memoryview(array.data).nbytes
            places[array] = start, size
        return array.dtype, array.shape, *places[array]

    message = msgspec.msgpack.encode(value, enc_hook=place)
    return Packet(message, b"".join(arrays))


def decode_call(packet: Packet, token: str) -> Call:
    try:
        greeting = msgspec.msgpack.decode(packet.message, type=_Greeting)
    except msgspec.DecodeError:
        greeting = _Greeting(VERSION, "")
    if not greeting.token or not hmac.compare_digest(greeting.token.encode(), token.encode()):
        raise RequestError(Status.FORBIDDEN, "a stage takes only its orchestrator's messages")
    if greeting.version != VERSION:
        raise invalid(f"the caller speaks protocol {greeting.version}, and this stage {VERSION}")
    return _decode(packet, Call)


def decode_response(packet: Packet) -> list[FromStage]:
    return _decode(packet, list[FromStage])


def _decode(packet: Packet, shape: Any) -> Any:
    payload = memoryview(packet.payload)

    def find(_: type, place: Any) -> Array:
        dtype, dimensions, start, end = place
        if not 0 <= start <= end <= len(payload):
            raise ValueError("an array lies outside the payload")
        return Array(dtype, tuple(dimensions), payload[start:end])

    try:
        return msgspec.msgpack.decode(packet.message, type=shape, dec_hook=find)
    except msgspec.DecodeError as error:
        raise invalid(f"not a stage message: {error}") from error
