"""What a client may set. A key that is not here is refused, unless it is null."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

from triton_omni.gateway.bodies import Strict
from triton_omni.gateway.json_values import MOST_VALUES, VALUE_BYTES
from triton_omni.gateway.pipeline import VoiceId
from triton_omni.gateway.realtime.events import Item, Reference, convert
from triton_omni.gateway.realtime.sound import Format, Pcm

_Share = Annotated[float, Meta(ge=0, le=1)]
_Wait = Annotated[int, Meta(ge=0, le=10_000)]
_Note = Annotated[str, Meta(max_length=2048)]
_Empty = Annotated[list[str], Meta(max_length=0)]
# Other objects are replaced whole, so that a key can be taken out of them.
_MERGED = {"audio", "input", "output", "format", "transcription", "turn_detection"}


class ServerVad(Strict):
    type: Literal["server_vad"] = "server_vad"
    threshold: _Share = 0.5
    prefix_padding_ms: _Wait = 300
    silence_duration_ms: _Wait = 500
    create_response: bool = True
    interrupt_response: bool = True


class Transcription(Strict):
    model: str | None = None
    language: str | None = None
    prompt: Literal[""] | None = None


class Input(Strict):
    format: Format = field(default_factory=Pcm)
    transcription: Transcription | None = None
    turn_detection: ServerVad | None = None


class Output(Strict):
    format: Format = field(default_factory=Pcm)
    voice: str | VoiceId | None = None
    speed: Annotated[float, Meta(ge=0.25, le=4)] = 1.0


class AudioSettings(Strict):
    input: Input = field(default_factory=Input)
    output: Output = field(default_factory=Output)


class Tool(Strict, kw_only=True):
    type: Literal["function"] = "function"
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class NamedTool(Strict):
    type: Literal["function"]
    name: str


class Retention(Strict):
    type: Literal["retention_ratio"]
    retention_ratio: _Share


class Sampling(Strict, omit_defaults=True):
    """The server checks the values. The keys are listed since the SDK takes paths among the same keywords."""

    temperature: Any = None
    top_p: Any = None
    top_k: Any = None
    repetition_penalty: Any = None
    min_tokens: Any = None
    ignore_eos: Any = None
    stop: Any = None
    seed: Any = None
    reply: Any = None
    chat_template_kwargs: Any = None
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)


class Settings(Strict):
    type: Literal["realtime"] = "realtime"
    object: Literal["realtime.session"] = "realtime.session"
    id: str | None = None
    model: str | None = None
    instructions: str = ""
    output_modalities: list[Literal["text", "audio"]] = field(default_factory=list)
    audio: AudioSettings = field(default_factory=AudioSettings)
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Annotated[int, Meta(ge=1)] | Literal["inf"] = "inf"
    truncation: Literal["auto", "disabled"] | Retention = "auto"
    include: _Empty | None = None
    tracing: Any = None
    sampling_parameters: Sampling = field(default_factory=Sampling)

    @property
    def spoken(self) -> bool:
        return "audio" in self.output_modalities

    @property
    def size(self) -> int:
        """Of their JSON."""
        return len(msgspec.json.encode(self))

    @property
    def memory(self) -> int:
        """About what they take as objects, at most: a value's JSON can be as short as four bytes."""
        return VALUE_BYTES * min(self.size // 4, MOST_VALUES) + self.size

    def updated(self, changes: dict[str, Any], within: str) -> "Settings":
        return convert(_merged(msgspec.to_builtins(self), changes), Settings, within)


class Scope(Strict):
    """The keys of `response.create` that are no settings of a session."""

    conversation: Literal["auto", "none"] | None = None
    input: Annotated[list[Item | Reference], Meta(max_length=1000)] | None = None
    metadata: Annotated[dict[_Note, _Note], Meta(max_length=256)] | None = None


def _merged(old: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Null takes a key back to its default."""
    merged = dict(old)
    for key, value in changes.items():
        if value is None:
            merged.pop(key, None)
        elif key in _MERGED and isinstance(value, dict) and isinstance(before := old.get(key) or {}, dict):
            same_type = value.get("type") in (None, before.get("type"))
            merged[key] = _merged(before if same_type else {}, value)
        else:
            merged[key] = value
    return merged
