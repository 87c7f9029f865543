"""What the pipeline can do for a call, and how it is asked."""

import asyncio
from collections.abc import Hashable
from typing import Any

import msgspec

from triton_omni.gateway.budget import Account
from triton_omni.gateway.pipeline import VoiceId, chosen_voice, stage_giving, talker_of
from triton_omni.gateway.realtime.errors import Refusal
from triton_omni.gateway.realtime.outbox import new_id
from triton_omni.gateway.realtime.settings import NamedTool, ServerVad, Settings
from triton_omni.gateway.realtime.sound import Pcmu, Recording
from triton_omni.gateway.upstream import Arguments, prepared
from triton_omni_client import (
    AsyncEventStream,
    AsyncOmniClient,
    Description,
    DoneEvent,
    InvalidRequestError,
    OmniError,
    Reply,
    TooLargeError,
)

_TRIAL_SECONDS = 5
_REQUEST_COPIES = 2  # its JSON, and gRPC's message
_LACKS = {
    "audio": "cannot listen: it takes no audio",
    "image": "cannot see: it takes no pictures",
    "speech": "cannot speak: it gives no audio",
}


class Pipeline:
    def __init__(self, client: AsyncOmniClient, described: Description, account: Account) -> None:
        self._client, self._described = client, described
        self.account = account
        thinker, speaks = stage_giving("text", described), "audio" in described.modalities
        self._talker = talker_of(described) if speaks else thinker
        self.transcribes = "transcript" in described.modalities
        self._transcriber = stage_giving("transcript", described) if self.transcribes else thinker
        # If the thinker reads a listener's words, those stand for a recording.
        self.reads_transcripts = self._transcriber != thinker
        lengths = (described.limits[name].get("max_model_len") for name in (thinker, self._talker))
        self.context: int = min(filter(None, lengths), default=2**31)
        self.limits = described.limits[described.name]
        self._abilities = {*described.inputs, *["speech"] * speaks}

    def require(self, ability: str, param: str) -> None:
        if ability not in self._abilities:
            raise Refusal(
                f"the pipeline {self._described.name!r} {_LACKS[ability]}", param, "unsupported_modality"
            )

    def cut_the_speech(self, done: DoneEvent) -> bool:
        """Whether the reply's audio ends before its text does."""
        return any(
            stage.finish_reason == "length" and "text" not in self._described.stages[name]["gives"]
            for name, stage in done.stages.items()
            if name != self._transcriber
        )

    def defaults(self) -> Settings:
        settings = Settings(id=new_id("sess"), model=self._described.name)
        settings.audio.input.turn_detection = ServerVad() if "audio" in self._abilities else None
        return self.checked(settings, "session")

    def checked(self, settings: Settings, within: str) -> Settings:
        """With what was left to the pipeline filled in."""
        most = 2 * self.limits["max_text_bytes"] + 2**16  # the instructions, the tools, and the rest
        if settings.size > most:
            raise Refusal(f"the settings are over the limit of {most} bytes", within, "too_large")
        if settings.spoken:
            self.require("speech", f"{within}.output_modalities")
        if settings.audio.input.transcription:
            self.require("audio", f"{within}.audio.input.transcription")
        if settings.model not in (None, self._described.name, *self._described.models.values()):
            raise Refusal(
                f"this server's model is {self._described.name!r}", f"{within}.model", "model_not_found"
            )
        output = settings.audio.output
        chosen_voice(output.voice, self._described)
        output.voice = output.voice.id if isinstance(output.voice, VoiceId) else output.voice
        spoken = (
            settings.spoken if settings.output_modalities else "audio" in self._described.available_modalities
        )
        settings.output_modalities = ["audio" if spoken else "text"]
        return settings

    async def try_out(self, settings: Settings, before: Settings) -> None:
        """Only the stages know their voices, languages and tools, so they get a request that needs no work.

        A server that is busy or down has no objection: the response will tell.
        """
        if (arguments := self.answering(settings, [])) != self.answering(before, []):
            messages = [*arguments["messages"], {"role": "user", "content": "?"}]
            await self.accepts(arguments | {"messages": messages, "reply": ""}, settings.size, "session")
        if (arguments := self.transcribing(settings))["stages"] and arguments != self.transcribing(before):
            await self.accepts(arguments | {"audio": Recording(Pcmu(), b"\xff" * 800).file()}, 0, "session")

    async def accepts(self, arguments: Arguments, size: int, param: str) -> bool:
        """False if the pipeline is busy or down. Its objection is raised as a refusal of `param`."""
        try:
            await asyncio.wait_for(self.generate(arguments, size), _TRIAL_SECONDS)
        except (InvalidRequestError, TooLargeError) as error:
            raise Refusal(error.message, param) from None
        except (OmniError, TimeoutError):
            return False
        return True

    async def generate(self, arguments: Arguments, size: int) -> Reply:
        """`size` is about how many bytes the arguments hold."""
        request = object()
        try:
            ready = await self._prepared(request, arguments, size)
            return await self._client.generate(**ready)
        finally:
            self.account.release(request)

    async def stream(
        self, request: Hashable, arguments: Arguments, size: int, **live: Any
    ) -> AsyncEventStream:
        """The SDK's copy stays on the account, as `request`, until the caller releases it."""
        ready = await self._prepared(request, arguments, size)
        return self._client.stream(**ready, **live)

    async def _prepared(self, request: Hashable, arguments: Arguments, size: int) -> Arguments:
        self.account.reserve(request, _REQUEST_COPIES * size)
        return await prepared(arguments, self.limits, size)

    def answering(self, settings: Settings, messages: list[dict[str, Any]]) -> Arguments:
        output, choice, most = settings.audio.output, settings.tool_choice, settings.max_output_tokens
        stages = dict(settings.sampling_parameters.stages)
        speech = {
            "voice": chosen_voice(output.voice, self._described),
            "speed": None if output.speed == 1 else output.speed,
        }
        if settings.spoken:
            stages[self._talker] = stages.get(self._talker, {}) | _given(speech)
        functions = [_given(msgspec.structs.asdict(tool) | {"type": None}) for tool in settings.tools]
        system = [{"role": "system", "content": settings.instructions}] if settings.instructions else []
        return msgspec.to_builtins(settings.sampling_parameters) | {
            "messages": [*system, *messages],
            "modalities": ["text", "audio"] if settings.spoken else ["text"],
            "tools": [{"type": "function", "function": each} for each in functions],
            "tool_choice": {"type": "function", "function": {"name": choice.name}}
            if isinstance(choice, NamedTool)
            else choice,
            "max_tokens": None if most == "inf" else most,
            "stages": stages,
        }

    def transcribing(self, settings: Settings) -> Arguments:
        asked = settings.audio.input.transcription
        stages = {self._transcriber: {"language": asked.language}} if asked and asked.language else {}
        return {"modalities": ["transcript"], "stages": stages}


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
