"""Events on their way to the client."""

import asyncio
import secrets
from collections import deque
from typing import Any

import msgspec
from fastapi import WebSocket

_PAUSE_BYTES, _MOST_BYTES = 2**20, 2**24


class UnreadError(Exception):
    """The client goes on asking, and reads no answers."""


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class Outbox:
    """`send` never waits, so nothing comes between a change of the session and the events that tell of it."""

    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket
        self._events: deque[bytes] = deque()
        self._bytes = 0
        self._filled, self._emptied, self._overflowed = asyncio.Event(), asyncio.Event(), asyncio.Event()

    @property
    def unsent(self) -> bool:
        return bool(self._events)

    def send(self, type: str, **fields: Any) -> None:
        if self._bytes > _MOST_BYTES:
            self._overflowed.set()
        if not self._overflowed.is_set():
            self._events.append(msgspec.json.encode({"type": type, "event_id": new_id("event"), **fields}))
            self._bytes += len(self._events[-1])
            self._filled.set()

    async def room(self) -> None:
        """A response waits here for a slow client."""
        if self._bytes > _PAUSE_BYTES:
            self._emptied.clear()
            await self._emptied.wait()

    async def flush(self) -> None:
        while self._events:
            event = self._events.popleft()
            self._bytes -= len(event)
            await self._websocket.send_text(event.decode())
        self._filled.clear()
        self._emptied.set()

    async def write(self) -> None:
        while await self._filled.wait():
            await self.flush()

    async def watch(self) -> None:
        await self._overflowed.wait()
        raise UnreadError
