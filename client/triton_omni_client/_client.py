"""The client for threads."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import grpc

from triton_omni_client import _requests, _responses
from triton_omni_client._endpoint import Endpoint, PemFile, credentials
from triton_omni_client._requests import File, Files, Messages, Request
from triton_omni_client._responses import Response
from triton_omni_client._results import Description, DoneEvent, Event, Reply


class OmniClient:
    """A connection to one pipeline, which any number of threads may use at once.

    `url` is the server's gRPC `host:port`, and `model` is the pipeline's name. The TLS settings
    are tritonclient's. `headers` go with every request, and `channel_args` to gRPC.
    """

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
        self._channel = self._endpoint.connect(grpc)
        self._closed = False

    def generate(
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
        return _responses.to_reply(list(self._send(request, timeout)))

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
    ) -> "EventStream":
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
        return EventStream(self._send(request, timeout))

    def describe(self, *, timeout: float | None = None) -> Description:
        """What the pipeline takes and gives."""
        request = _requests.control(self._endpoint.model, {"type": "describe"})
        return _responses.to_description(list(self._send(request, timeout)))

    def close(self) -> None:
        """Abort the running requests, and close the connection."""
        self._closed = True
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, request: Request, timeout: float | None) -> "_Call":
        if self._closed:
            raise RuntimeError("the client is closed")
        return _Call(self._endpoint, self._endpoint.send(request, timeout))


class EventStream:
    """The events of one running request, for one `for` loop."""

    def __init__(self, call: "_Call") -> None:
        self._call = call

    def __iter__(self) -> Iterator[Event]:
        # The loop holds the only reference to this generator, so leaving the loop runs `finally`
        # at once, even while a variable or a traceback still holds the stream.
        try:
            done = False
            for response in self._call:
                if event := _responses.to_event(response):
                    done = done or isinstance(event, DoneEvent)
                    yield event
            if not done and not self._call.closed:
                raise _responses.cut_short()
        finally:
            self.close()

    def close(self) -> None:
        """Abort the request, from any thread. A loop over the stream ends without an error."""
        self._call.close()


class _Call:
    """One request's gRPC stream. gRPC cancels it when nothing refers to it any more."""

    def __init__(self, endpoint: Endpoint, rpc: Any) -> None:
        self._endpoint = endpoint
        self._rpc = rpc
        self.closed = False

    def __iter__(self) -> Iterator[Response]:
        try:
            for message in self._rpc:
                yield _responses.unpack(message, self._endpoint.model)
        except grpc.RpcError as error:
            if not self.closed:
                raise self._endpoint.explain(error) from None
        finally:
            self._rpc.cancel()

    def close(self) -> None:
        self.closed = True
        self._rpc.cancel()
