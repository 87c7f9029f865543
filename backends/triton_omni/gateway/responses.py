"""Responses whose work stops when their client leaves, which aborts its request."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from typing import Any

import msgspec
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from triton_omni.gateway.errors import ApiError
from triton_omni_client import OmniError

EVENTS = "text/event-stream"
FINISH_REASON = "X-Finish-Reason"


def event(data: dict[str, Any]) -> bytes:
    """A server-sent event."""
    name = b"event: %s\n" % data["type"].encode() if "type" in data else b""
    return b"%sdata: %s\n\n" % (name, msgspec.json.encode(data))


async def whole(
    request: Request,
    work: Coroutine[Any, Any, bytes | dict[str, Any]],
    media_type: str = "application/json",
    headers: dict[str, str] | None = None,  # which the work may fill
) -> Response:
    if (content := await _while_connected(request.receive, work)) is None:
        return Response(status_code=499)
    return Response(
        content if isinstance(content, bytes) else msgspec.json.encode(content), 200, headers, media_type
    )


class Streamed(Response):
    """The headers wait for the first chunk, which may be empty, so that a refusal has its own status."""

    def __init__(self, chunks: AsyncGenerator[bytes, None], media_type: str = EVENTS) -> None:
        self._chunks, self.media_type, self.status_code, self.background = chunks, media_type, 200, None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})  # the second is nginx's

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _while_connected(receive, self._send(send))

    async def _send(self, send: Send) -> None:
        async with aclosing(self._chunks) as chunks:
            first, last = await anext(chunks), b""
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            try:
                async for chunk in chunks:
                    if chunk:
                        await send({"type": "http.response.body", "body": chunk, "more_body": True})
            except OmniError as error:
                if self.media_type != EVENTS:
                    return  # a file has no place for an error, so the connection breaks off
                last = event(ApiError.of(error).body)
            await send({"type": "http.response.body", "body": last})


async def _while_connected(receive: Receive, work: Coroutine[Any, Any, Any]) -> Any:
    """The work's result, or `None` if the client left first. The request's body has been read."""

    async def cancel_on_leaving() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(cancel_on_leaving())
            try:
                return await work
            finally:
                watcher.cancel()
    except TimeoutError:
        if not deadline.expired():
            raise
        return None
