"""What each of a client's events does."""

import asyncio

from triton_omni.gateway.errors import ApiError
from triton_omni.gateway.realtime import events
from triton_omni.gateway.realtime.conversation import Conversation
from triton_omni.gateway.realtime.entry import Entry, entry_of, messages_of
from triton_omni.gateway.realtime.errors import Refusal, error_of
from triton_omni.gateway.realtime.live import Turn
from triton_omni.gateway.realtime.microphone import Microphone
from triton_omni.gateway.realtime.outbox import Outbox
from triton_omni.gateway.realtime.pipeline import Pipeline
from triton_omni.gateway.realtime.responder import Responder
from triton_omni.gateway.realtime.sound import Recording
from triton_omni.gateway.realtime.transcripts import Transcripts, settled

_LONGEST_TURN_SECONDS = 300


class Session:
    def __init__(self, pipeline: Pipeline, outbox: Outbox, tasks: asyncio.TaskGroup) -> None:
        self._pipeline, self._outbox, self._settings = pipeline, outbox, pipeline.defaults()
        self._conversation = Conversation(pipeline, outbox)
        self._transcripts = Transcripts(pipeline, outbox, tasks)
        self._responder = Responder(pipeline, self._conversation, self._transcripts, outbox, tasks)
        longest_ms = 1000 * min(_LONGEST_TURN_SECONDS, pipeline.limits["max_audio_seconds"])
        self._microphone = Microphone(self._settings.audio.input, longest_ms, outbox, self)
        outbox.send("session.created", session=self._settings)

    @property
    def busy(self) -> bool:
        return self._responder.busy or self._outbox.unsent

    async def handle(self, frame: str | bytes) -> None:
        event_id = None
        try:
            fields = events.decode(frame)
            event_id = given if isinstance(given := fields.get("event_id"), str) else None
            await self._act(events.convert(fields, events.Event))
        except ApiError as error:
            self._outbox.send("error", error=error_of(error) | {"event_id": event_id})

    def close(self) -> None:
        self._microphone.close()
        self._responder.keep(None)

    def interrupt(self) -> None:
        if (detection := self._settings.audio.input.turn_detection) and detection.interrupt_response:
            self._responder.interrupt()

    def prepare(self, turn: Turn) -> None:
        """Begins the requests that the turn would lead to if it ended now."""
        pipeline, entries, answering = self._pipeline, self._conversation.entries, None
        detection = self._settings.audio.input.turn_detection
        unasked = detection and not detection.create_response
        if not unasked and not self._responder.current and not any(entry.pending for entry in entries):
            answering = pipeline.answering(self._settings, messages_of(entries, pipeline))
        turn.expect("transcript", pipeline, self._transcripts.arguments(self._settings), words=False)
        turn.expect("reply", pipeline, answering, words=pipeline.reads_transcripts)

    async def take(self, turn: Turn, recording: Recording, detected: bool) -> None:
        item = events.Message(
            id=turn.item_id, status="completed", role="user", content=[events.Part("input_audio")]
        )
        self._responder.keep(turn)
        await self._add(Entry(item, {0: recording}), None, turn)
        if (
            detected
            and (detection := self._settings.audio.input.turn_detection)
            and detection.create_response
        ):
            self._responder.answer(self._settings)

    async def _act(self, event: events.Event) -> None:
        match event:
            case events.UpdateSession():
                settings = self._pipeline.checked(self._settings.updated(event.session, "session"), "session")
                await self._pipeline.try_out(settings, self._settings)
                settings.id = self._settings.id
                self._settings = settings
                self._microphone.configure(settings.audio.input)
                self._outbox.send("session.updated", session=settings)
            case events.Append():
                self._pipeline.require("audio", "audio")
                await self._microphone.append(event.audio)
            case events.Commit():
                await self._microphone.commit()
            case events.Clear():
                self._microphone.clear()
                self._outbox.send("input_audio_buffer.cleared")
            case events.CreateItem():
                entry = entry_of(event.item, self._settings.audio.input.format, self._pipeline)
                await self._add(entry, event.previous_item_id)
            case events.DeleteItem():
                self._conversation.delete([self._conversation.find(event.item_id)])
            case events.RetrieveItem():
                await settled([entry := self._conversation.find(event.item_id)])
                self._outbox.send("conversation.item.retrieved", item=entry.with_audio())
            case events.TruncateItem():
                await self._transcripts.room()
                self._responder.truncate(event.item_id, event.audio_end_ms)
            case events.CreateResponse():
                self._responder.create(self._settings, event.response or {})
            case events.CancelResponse():
                self._responder.cancel(event.response_id)

    async def _add(self, entry: Entry, previous_id: str | None, turn: Turn | None = None) -> None:
        if entry.recordings:
            await self._transcripts.room()
        try:
            self._conversation.admit(entry, previous_id, self._settings.truncation != "disabled")
        except Refusal:
            self._responder.keep(None)
            raise
        if turn:
            previous_id = self._conversation.previous_id(entry)
            self._outbox.send("input_audio_buffer.committed", item_id=entry.id, previous_item_id=previous_id)
        self._conversation.announce(entry, "added")
        self._conversation.announce(entry, "done")
        self._transcripts.hear(entry, self._settings, turn)
