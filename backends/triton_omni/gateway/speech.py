"""`/v1/audio/speech`: a text read aloud."""

from collections.abc import AsyncGenerator
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request, Response
from msgspec import Meta

from triton_omni.gateway.bodies import Body, one_of, read_json, with_stage
from triton_omni.gateway.errors import ApiError, require_whole
from triton_omni.gateway.pipeline import VoiceId, chosen_voice, pipeline_of, stage_giving, talker_of, timings
from triton_omni.gateway.responses import EVENTS, FINISH_REASON, Streamed, event, whole
from triton_omni.gateway.sound import FORMATS, Encoder, encode_file
from triton_omni_client import AsyncOmniClient, AudioEvent, DoneEvent

router = APIRouter()


class SpeechBody(Body, kw_only=True):
    neutral: ClassVar = {"instructions": ("",)}

    input: str
    voice: str | VoiceId | None = None
    response_format: str = "mp3"
    speed: Annotated[float, Meta(ge=0.25, le=4)] = 1
    stream_format: str | None = None
    stream: bool | None = None
    seed: int | None = None


@router.post("/v1/audio/speech")
async def speak(request: Request) -> Response:
    body, pipeline = await read_json(request, SpeechBody), pipeline_of(request)
    one_of("response_format", body.response_format, FORMATS)
    one_of("stream_format", body.stream_format or "audio", ("audio", "sse"))
    if not body.input.strip():
        raise ApiError(400, "input is empty", "input", "invalid_value")
    description = await pipeline.named(body.model)
    talker, thinker = talker_of(description), stage_giving("text", description)
    voice, speed = chosen_voice(body.voice, description), None if body.speed == 1 else body.speed
    stages = with_stage(with_stage(body.stages, talker, voice=voice, speed=speed), thinker, reply=body.input)
    asked: dict[str, Any] = {"modalities": ["audio"], "seed": body.seed, "stages": stages}
    media_type = EVENTS if body.stream_format == "sse" else FORMATS[body.response_format].media_type
    if _streams(request, body):
        return Streamed(_chunks(pipeline.client, asked, body), media_type)
    headers: dict[str, str] = {}

    async def file() -> bytes:
        reply = await pipeline.client.generate(**asked)
        require_whole(reply.finish_reason)
        headers[FINISH_REASON] = reply.finish_reason
        return await encode_file(body.response_format, reply.audio)

    return await whole(request, file(), media_type, headers)


def _streams(request: Request, body: SpeechBody) -> bool:
    """A streamed WAV or FLAC file cannot state its length, so those two stream only when asked to."""
    if body.stream_format or body.stream is not None:
        return body.stream_format == "sse" or body.stream is not False
    # The `openai` package sends that header for `with_streaming_response`.
    asked = request.headers.get("x-stainless-raw-response") == "stream"
    return asked or body.response_format not in ("wav", "flac")


async def _chunks(
    client: AsyncOmniClient, asked: dict[str, Any], body: SpeechBody
) -> AsyncGenerator[bytes, None]:
    encoder, as_events = Encoder(body.response_format), body.stream_format == "sse"

    def piece(data: bytes) -> bytes:
        return event({"type": "speech.audio.delta", "audio": data}) if as_events and data else data

    async for each in client.stream(**asked):
        if isinstance(each, AudioEvent):
            yield piece(await encoder.encode(each.audio))
        elif isinstance(each, DoneEvent):
            require_whole(each.finish_reason)
            yield piece(encoder.finish())
            if as_events:
                read, written = each.usage.prompt_tokens, each.usage.completion_tokens
                usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
                yield event({"type": "speech.audio.done", "usage": usage, "triton_omni": timings(each)})
