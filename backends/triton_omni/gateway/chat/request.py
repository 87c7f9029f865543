"""From a chat request to the SDK's arguments. The pipeline checks the messages, and the values' ranges."""

from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from triton_omni.gateway.bodies import Body, Strict, one_of, with_stage
from triton_omni.gateway.errors import ApiError
from triton_omni.gateway.pipeline import VoiceId, chosen_voice, stage_giving, talker_of
from triton_omni.gateway.sound import FORMATS
from triton_omni_client import Description

_MODALITIES = ("text", "audio", "transcript", "image", "video")
_AUDIO_FORMATS = [name.replace("pcm", "pcm16") for name in FORMATS]
_PASSED_ON = (
    *("tools", "tool_choice", "n", "seed", "stop", "temperature", "top_p"),
    *("top_k", "min_tokens", "ignore_eos", "repetition_penalty", "chat_template_kwargs"),
)


class _AudioOptions(Strict):
    format: str | None = None
    voice: str | VoiceId | None = None


class _StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None
    continuous_usage_stats: bool | None = None  # vLLM's; the usage still comes only at the end


class ChatBody(Body, kw_only=True):
    neutral: ClassVar = {
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "logit_bias": ({},),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "response_format": ({"type": "text"},),
        "parallel_tool_calls": (True,),
        "store": (False,),
        "verbosity": ("medium",),
        "reasoning_effort": (),
    }
    ignored: ClassVar = (
        *Body.ignored,
        *("metadata", "service_tier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )

    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    modalities: Annotated[list[str], Meta(min_length=1)] = msgspec.field(default_factory=lambda: ["text"])
    audio: _AudioOptions | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    n: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    repetition_penalty: float | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def audio_format(self) -> str | None:
        """A key of `FORMATS`, if the reply is spoken."""
        if "audio" not in self.modalities:
            return None
        return ((self.audio and self.audio.format) or ("pcm" if self.stream else "wav")).removesuffix("16")


def arguments(body: ChatBody, description: Description) -> dict[str, Any]:
    for modality in body.modalities:
        one_of("modalities", modality, _MODALITIES)
    givers = {modality: stage_giving(modality, description) for modality in dict.fromkeys(body.modalities)}
    stages = body.stages
    if body.audio:
        if "audio" not in givers:
            raise ApiError(400, 'audio needs "audio" in modalities', "audio", "invalid_value")
        one_of("audio.format", body.audio.format or "wav", _AUDIO_FORMATS)
        voice = chosen_voice(body.audio.voice, description)
        stages = with_stage(stages, talker_of(description), voice=voice)
    if "audio" in givers and "text" in description.modalities:  # for the speech's transcript
        givers["text"] = stage_giving("text", description)
    for tool in body.tools or ():
        if isinstance(function := tool.get("function"), dict) and function.get("strict"):
            message = "strict tools are not supported: a call's arguments are not held to the schema"
            raise ApiError(400, message, "tools", "unsupported_parameter")
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    passed = {key: getattr(body, key) for key in _PASSED_ON}
    return passed | {"modalities": list(givers), "max_tokens": limit, "stages": stages}
