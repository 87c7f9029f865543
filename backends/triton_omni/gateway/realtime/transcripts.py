"""Finds the words of items: what a user said, and what a user heard of a reply."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from triton_omni.gateway.realtime.entry import Entry
from triton_omni.gateway.realtime.errors import error_of
from triton_omni.gateway.realtime.live import LiveRequest, Turn
from triton_omni.gateway.realtime.outbox import Outbox
from triton_omni.gateway.realtime.pipeline import Arguments, Pipeline
from triton_omni.gateway.realtime.settings import Settings
from triton_omni.gateway.realtime.sound import Recording
from triton_omni.gateway.realtime.speech import Speech
from triton_omni_client import OmniError, TranscriptEvent

_MOST_AT_ONCE = 4
_SHORTEST_MS = 500  # in less, a listener invents more than it hears
_EVENT = "conversation.item.input_audio_transcription"


async def settled(entries: Iterable[Entry]) -> None:
    while pending := [entry.pending for entry in entries if entry.pending]:
        await asyncio.wait(pending)


class Transcripts:
    def __init__(self, pipeline: Pipeline, outbox: Outbox, tasks: asyncio.TaskGroup) -> None:
        self._pipeline, self._outbox, self._tasks = pipeline, outbox, tasks
        self._running: set[asyncio.Task[None]] = set()

    def arguments(self, settings: Settings) -> Arguments | None:
        """`None` if nobody needs the user's words."""
        wanted = settings.audio.input.transcription or self._pipeline.reads_transcripts
        return self._pipeline.transcribing(settings) if wanted else None

    async def room(self) -> None:
        while len(self._running) >= _MOST_AT_ONCE:
            await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)

    def hear(self, entry: Entry, settings: Settings, turn: Turn | None = None) -> None:
        arguments = self.arguments(settings)
        live = turn.claim("transcript", arguments) if turn else None
        if arguments and entry.recordings:
            shown = settings.audio.input.transcription is not None
            task = self._start(entry, partial(self._hear, entry, arguments, live, shown))
            if live:
                task.add_done_callback(lambda _: live.close())

    def truncate(self, entry: Entry, heard_ms: float) -> None:
        """The reply's text and audio are kept, since the client may yet report that it played more."""
        speech = entry.speech
        assert speech
        speech.heard_ms = heard_ms = min(heard_ms, speech.length_ms)
        entry.parts[0].transcript = speech.estimate(heard_ms)
        if entry.pending:
            entry.pending.cancel()
        all_heard = speech.whole and heard_ms == speech.length_ms
        if self._pipeline.transcribes and heard_ms >= _SHORTEST_MS and not all_heard:
            self._start(entry, partial(self._locate, entry, speech))
        self._outbox.send(
            "conversation.item.truncated", item_id=entry.id, content_index=0, audio_end_ms=round(heard_ms)
        )

    def _start(self, entry: Entry, work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        def forget(task: asyncio.Task[None]) -> None:
            self._running.discard(task)
            if entry.pending is task:
                entry.pending = None

        entry.pending = task = self._tasks.create_task(work())
        self._running.add(task)
        task.add_done_callback(forget)
        return task

    async def _hear(self, entry: Entry, arguments: Arguments, live: LiveRequest | None, shown: bool) -> None:
        for index, recording in entry.recordings.items():
            part = entry.parts[index]
            about = {"item_id": entry.id, "content_index": index}
            try:
                if part.transcript is None:
                    part.transcript = await self._words(recording, arguments, live)
            except OmniError as error:
                if shown:
                    self._outbox.send(f"{_EVENT}.failed", **about, error=error_of(error))
                continue
            if shown:
                usage = {"type": "duration", "seconds": recording.seconds}
                self._outbox.send(f"{_EVENT}.delta", **about, delta=part.transcript)
                self._outbox.send(f"{_EVENT}.completed", **about, transcript=part.transcript, usage=usage)

    async def _locate(self, entry: Entry, speech: Speech) -> None:
        with suppress(OmniError):  # the estimate stands
            words = await self._words(speech.ending(), {"modalities": ["transcript"]})
            if (text := speech.locate(words)) is not None:
                entry.parts[0].transcript = text

    async def _words(
        self, recording: Recording, arguments: Arguments, live: LiveRequest | None = None
    ) -> str:
        if live:
            # It fails if the user paused for longer than the server waits. The whole recording will not.
            with suppress(OmniError), closing(live.finish(recording.data)) as stream:
                return "".join([event.text async for event in stream if isinstance(event, TranscriptEvent)])
        return (await self._pipeline.client.generate(audio=recording.wav, **arguments)).transcript or ""
