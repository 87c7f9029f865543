"""From Triton's responses to events, replies and errors.

This reads the protobuf itself: `InferResult.as_numpy` builds an array of objects for each string,
which costs more than all the rest of a text event. Event types, fields and tensors that this
version does not know are passed over, so that it works with a newer server.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from triton_omni_client import _errors
from triton_omni_client._audio import Audio
from triton_omni_client._results import (
    AudioEvent,
    Description,
    DoneEvent,
    Event,
    Reply,
    TextEvent,
    TranscriptEvent,
)

_LENGTH_PREFIX = 4  # before each element of a BYTES tensor


class Response(NamedTuple):
    event: dict[str, Any]
    tensors: dict[str, bytes]


def unpack(message: Any, model: str) -> Response:
    """Open a `ModelStreamInferResponse`, or raise the error in it."""
    if message.error_message:
        raise _errors.from_message(message.error_message, model)
    body = message.infer_response
    tensors = {out.name: raw for out, raw in zip(body.outputs, body.raw_output_contents, strict=True)}
    if "event" not in tensors:
        raise _errors.UnknownModelError(f"the model {model!r} is not a triton-omni pipeline")
    event = msgspec.json.decode(tensors["event"][_LENGTH_PREFIX:])
    if event["type"] == "error":
        raise _errors.from_status(event["status"], event["message"])
    return Response(event, tensors)


def to_event(response: Response) -> Event | None:
    event = response.event
    match event["type"]:
        case "text":
            return TextEvent(request_id=event["request_id"], index=event["index"], text=_text(response))
        case "audio" if audio := _audio(response):
            return AudioEvent(request_id=event["request_id"], index=event["index"], audio=audio)
        case "transcript":
            return msgspec.convert(event, TranscriptEvent)
        case "done":
            return msgspec.convert(event, DoneEvent)
    return None


def to_reply(responses: Iterable[Response]) -> Reply:
    response = _find("done", responses)
    done = msgspec.convert(response.event, DoneEvent)
    return Reply(
        request_id=done.request_id,
        text=_text(response),
        audio=_audio(response),
        transcript=response.event.get("transcript"),
        finish_reason=done.finish_reason,
        usage=done.usage,
        stages=done.stages,
    )


def to_description(responses: Iterable[Response]) -> Description:
    return msgspec.convert(_find("description", responses).event, Description)


def cut_short() -> _errors.OmniError:
    return _errors.UnreachableError("the server ended the stream before the reply was complete")


def _find(event_type: str, responses: Iterable[Response]) -> Response:
    for response in responses:
        if response.event["type"] == event_type:
            return response
    raise cut_short()


def _text(response: Response) -> str:
    return response.tensors.get("text_output", b"")[_LENGTH_PREFIX:].decode()


def _audio(response: Response) -> Audio | None:
    if not (raw := response.tensors.get("audio_output")):
        return None
    samples = np.frombuffer(raw, "<f4").astype(np.float32)  # a copy, which the caller may write to
    return Audio(samples, response.event["sample_rate"], response.event["channels"])
