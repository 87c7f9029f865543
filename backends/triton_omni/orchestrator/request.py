"""From what a client sent to a request that is known to be well formed."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from triton_omni.orchestrator.conversation import Conversation
from triton_omni.orchestrator.received import Received, too_large
from triton_omni.pipeline.spec import Pipeline
from triton_omni.protocol.errors import invalid
from triton_omni.protocol.messages import Media, Struct, Turn
from triton_omni.protocol.params import convert

MAX_CHOICES = 16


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
    tools: str | None
    modalities: frozenset[str]
    stream: bool
    seed: int
    choices: int
    data_urls: bool
    flat: Mapping[str, Any]  # for the thinker
    stages: Mapping[str, Mapping[str, Any]]


def parse_request(received: Received, pipeline: Pipeline) -> Request:
    keys = {key: value for key, value in received.parameters.items() if not key.startswith("triton_")}
    keys |= received.json("sampling_parameters", dict[str, Any], pipeline.limits.max_text_bytes)
    own = {key: value for key in Options.__struct_fields__ if (value := keys.pop(key, None)) is not None}
    try:
        options = convert(own, Options)
    except ValueError as error:
        raise invalid(f"sampling_parameters: {error}") from None

    conversation = Conversation(received, pipeline.limits)
    turns, media = conversation.turns, tuple(conversation.media)
    if (size := options.n * sum(len(each.file.data) for each in media)) > pipeline.limits.max_media_bytes:
        raise too_large(
            f"with n of {options.n}, the request", size, pipeline.limits.max_media_bytes, "bytes of files"
        )
    if not media and not any(turn.text.strip() or turn.calls for turn in turns):
        dictated = any(each.get("reply") is not None for each in (keys, *options.stages.values()))
        turns = [Turn("user", "")] if dictated else []
    if pipeline.system_prompt and turns and turns[0].role != "system":
        turns.insert(0, Turn("system", pipeline.system_prompt))
    return Request(
        tuple(turns),
        media,
        conversation.tools,
        frozenset(name.decode(errors="replace") for name in received.strings.get("modalities") or [b"text"]),
        options.stream if received.stream is None else received.stream,
        secrets.randbits(63) if options.seed is None else options.seed % 2**63,
        options.n,
        options.media_encoding == "data_url",
        keys,
        options.stages,
    )
