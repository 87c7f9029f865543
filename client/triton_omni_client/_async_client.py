"""The client for asyncio."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Self

import grpc

from triton_omni_client import _requests, _responses
from triton_omni_client._endpoint import Endpoint, PemFile, credentials
from triton_omni_client._errors import UnreachableError
from triton_omni_client._requests import File, Files, Messages, Request
from triton_omni_client._responses import Response
from triton_omni_client._results import Description, DoneEvent, Event, Reply


class AsyncOmniClient:
    """`OmniClient` for asyncio. Any number of tasks on one event loop may use it at once."""

    def __init__(
        self,
        url: str = "localhost:8001",
        *,
        model: str = "omni",
        ssl: bool = False,
        root_certificates: PemFile | None = None,
        private_key: PemFile | None = None,
        certificate_chain: PemFile | None = None,
        creds: grpc.ChannelCredentials | None = None,
        headers: Mapping[str, str] | None = None,
        channel_args: Sequence[tuple[str, Any]] | None = None,
    ) -> None:
        creds = creds or credentials(ssl, root_certificates, private_key, certificate_chain)
        self._endpoint = Endpoint(url, model, creds, headers, channel_args)
        self._channel: Any = None
        self._closed = False

    async def generate(
        self,
        text: str | None = None,
        *,
        messages: Messages | None = None,
        audio: Files | None = None,
        image: Files | None = None,
        video: Files | None = None,
        mask: File | None = None,
        tools: Messages | None = None,
        modalities: Sequence[str] | None = None,
        timeout: float | None = None,
        **sampling: Any,
    ) -> Reply:
        """Ask, and wait for the whole reply.

        `text` and the files are the user's turn, after any `messages`. A file is a path or its
        bytes. `timeout` is in seconds, for the whole reply. Other keywords are sampling parameters.
        """
        request = _requests.generation(
            self._endpoint.model,
            text=text,
            messages=messages,
            files={"audio": audio, "image": image, "video": video, "mask": mask},
            tools=tools,
            modalities=modalities,
            sampling=sampling,
            stream=False,
        )
        return _responses.to_reply(await self._send(request, timeout).read_all())

    def stream(
        self,
        text: str | None = None,
        *,
        messages: Messages | None = None,
        audio: Files | None = None,
        image: Files | None = None,
        video: Files | None = None,
        mask: File | None = None,
        tools: Messages | None = None,
        modalities: Sequence[str] | None = None,
        timeout: float | None = None,
        **sampling: Any,
    ) -> "AsyncEventStream":
        """Ask as `generate` does, and get the reply as it is made. Leaving the loop aborts the request."""
        request = _requests.generation(
            self._endpoint.model,
            text=text,
            messages=messages,
            files={"audio": audio, "image": image, "video": video, "mask": mask},
            tools=tools,
            modalities=modalities,
            sampling=sampling,
            stream=True,
        )
        return AsyncEventStream(self._send(request, timeout))

    async def describe(self, *, timeout: float | None = None) -> Description:
        """What the pipeline takes and gives."""
        request = _requests.control(self._endpoint.model, {"type": "describe"})
        return _responses.to_description(await self._send(request, timeout).read_all())

    async def close(self) -> None:
        """Abort the running requests, and close the connection."""
        self._closed = True
        if self._channel is not None:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _send(self, request: Request, timeout: float | None) -> "_Call":
        if self._closed:
            raise RuntimeError("the client is closed")
        if self._channel is None:
            # A channel belongs to the loop that it is made on, and a client may be made before that runs.
            self._channel = self._endpoint.connect(grpc.aio)
        return _Call(self._endpoint, self._endpoint.send(request, timeout))


class AsyncEventStream:
    """The events of one running request, for one `async for` loop."""

    def __init__(self, call: "_Call") -> None:
        self._call = call

    def __aiter__(self) -> AsyncIterator[Event]:
        return _Events(self._call)

    def close(self) -> None:
        """Abort the request, from any task. A loop over the stream ends without an error."""
        self._call.close()


class _Events:
    """Held by the `async for` loop alone, so it is destroyed as the loop is left.

    An async generator would not do: after `break`, its `finally` waits for a later turn of the event loop.
    """

    def __init__(self, call: "_Call") -> None:
        self._call = call
        self._done = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while response := await self._call.read():
            if event := _responses.to_event(response):
                self._done = self._done or isinstance(event, DoneEvent)
                return event
        if not self._done and not self._call.closed:
            raise _responses.cut_short()
        raise StopAsyncIteration

    def __del__(self) -> None:
        self._call.close()


class _Call:
    """One request's gRPC stream, which is cancelled when nothing refers to it any more."""

    def __init__(self, endpoint: Endpoint, rpc: Any) -> None:
        self._endpoint = endpoint
        self._rpc = rpc
        self.closed = False

    async def read(self) -> Response | None:
        """The next response, or `None` at the end."""
        try:
            message = await self._rpc.read()
            return None if message is grpc.aio.EOF else _responses.unpack(message, self._endpoint.model)
        except grpc.RpcError as error:
            raise self._endpoint.explain(error) from None
        except asyncio.CancelledError:
            # gRPC raises this for a closed call too, which would end a task that nobody cancelled.
            task = asyncio.current_task()
            if task is None or task.cancelling():
                self.close()
                raise
            if self.closed:
                return None
            raise UnreachableError(f"the connection to {self._endpoint.url} was closed") from None
        except BaseException:
            self.close()
            raise

    async def read_all(self) -> list[Response]:
        responses = []
        while response := await self.read():
            responses.append(response)
        return responses

    def close(self) -> None:
        self.closed = True
        self._rpc.cancel()

    def __del__(self) -> None:
        self.close()
