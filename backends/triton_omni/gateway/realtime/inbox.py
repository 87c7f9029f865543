"""A client's events that have not been handled yet."""

import asyncio
import sys

from fastapi import WebSocket, WebSocketDisconnect

_MOST_BYTES = 2**24


class Inbox:
    """It reads ahead, so that a client's leaving is seen while one of its events waits for a stage."""

    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket
        self._frames: asyncio.Queue[str | bytes] = asyncio.Queue()
        self._bytes = 0
        self._taken = asyncio.Event()

    async def read(self) -> None:
        while (message := await self._websocket.receive())["type"] == "websocket.receive":
            self._frames.put_nowait(frame := message.get("text") or message.get("bytes") or "")
            self._bytes += sys.getsizeof(frame)
            while self._bytes > _MOST_BYTES:
                self._taken.clear()
                await self._taken.wait()
        raise WebSocketDisconnect

    async def take(self) -> str | bytes:
        await asyncio.sleep(0)  # `get` lets nothing else run while frames wait
        frame = await self._frames.get()
        self._bytes -= sys.getsizeof(frame)
        self._taken.set()
        return frame
