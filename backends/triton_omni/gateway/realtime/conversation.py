"""A call's history."""

from collections.abc import Iterable

from triton_omni.gateway.realtime.context import oldest
from triton_omni.gateway.realtime.entry import Entry
from triton_omni.gateway.realtime.errors import Refusal
from triton_omni.gateway.realtime.events import FunctionCall, FunctionCallOutput
from triton_omni.gateway.realtime.outbox import Outbox, new_id
from triton_omni.gateway.realtime.pipeline import Pipeline

_MOST_ITEMS, _MOST_BYTES = 1000, 2**26
_WITH_AUDIO = 16  # the latest items; earlier ones keep only what a prompt needs


class Conversation:
    def __init__(self, pipeline: Pipeline, outbox: Outbox) -> None:
        self.id = new_id("conv")
        self.entries: list[Entry] = []
        self._pipeline, self._outbox = pipeline, outbox

    def find(self, item_id: str, param: str = "item_id") -> Entry:
        for entry in self.entries:
            if entry.id == item_id:
                return entry
        raise Refusal(f"the conversation has no item {item_id!r}", param, "item_not_found")

    def admit(self, entry: Entry, previous_id: str | None, may_drop: bool) -> None:
        """Adds a client's item, and drops the oldest turns if there is no room for it."""
        if any(each.id == entry.id for each in self.entries):
            raise Refusal(f"the conversation already has an item {entry.id!r}", "item.id")
        calls = [each.item.call_id for each in self.entries if isinstance(each.item, FunctionCall)]
        if isinstance(entry.item, FunctionCallOutput) and entry.item.call_id not in calls:
            raise Refusal(f"the conversation has no call {entry.item.call_id!r}", "item.call_id")
        index = 0 if previous_id == "root" else len(self.entries)
        if previous_id not in (None, "root"):
            index = self.entries.index(self.find(previous_id, "previous_item_id")) + 1
        entries = [*self.entries[:index], entry, *self.entries[index:]]
        dropped = oldest(entries, self._fits) if may_drop else []
        if entry in dropped or not self._fits([each for each in entries if each not in dropped]):
            limits = self._pipeline.limits
            raise Refusal(
                f"a conversation holds {_MOST_ITEMS} items, {limits['max_files']} files, "
                f"{limits['max_text_bytes']} bytes of text and {_MOST_BYTES} bytes in all",
                "item",
                "conversation_full",
            )
        self.insert(entry, index)
        self.delete(dropped)

    def insert(self, entry: Entry, index: int) -> None:
        self.entries.insert(index, entry)
        for each in self.entries[:-_WITH_AUDIO]:
            if not each.pending and each.item.status != "in_progress":
                each.recordings, each.speech = each.sounds(self._pipeline), None

    def make_room(self) -> None:
        """For replies, which are never refused."""
        self.delete(oldest(self.entries, self._fits))

    def previous_id(self, entry: Entry) -> str | None:
        index = self.entries.index(entry)
        return self.entries[index - 1].id if index else None

    def announce(self, entry: Entry, state: str) -> None:
        if entry in self.entries:
            self._outbox.send(
                f"conversation.item.{state}", previous_item_id=self.previous_id(entry), item=entry.item
            )

    def delete(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry in self.entries:
                self.entries.remove(entry)
                if entry.pending:
                    entry.pending.cancel()
                self._outbox.send("conversation.item.deleted", item_id=entry.id)

    def _fits(self, entries: list[Entry]) -> bool:
        limits, pipeline = self._pipeline.limits, self._pipeline
        sounds = 0 if pipeline.reads_transcripts else sum(len(entry.recordings) for entry in entries)
        pictures = sum(part.type == "input_image" for entry in entries for part in entry.parts)
        return (
            len(entries) <= _MOST_ITEMS
            and sounds + pictures <= limits["max_files"]
            and sum(len(entry.text.encode()) + 16 for entry in entries) <= limits["max_text_bytes"]
            and sum(entry.size for entry in entries) <= _MOST_BYTES
        )
