"""All that is said on one request's gRPC stream, without the waiting: what the two clients share.

Messages about a request travel on its own stream, which keeps their order and reaches the same server
behind a load balancer. A request is ended by `abort`, since cancelling the stream can crash Triton 2.51.
"""

import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any

from triton_omni_client import _errors, _requests, _responses
from triton_omni_client._requests import Request
from triton_omni_client._responses import Response

PING_SECONDS = 2.0  # of silence: Triton never ends the requests of a model whose process has died
FAREWELL_SECONDS = 10.0  # for a stream to end by itself, before it is cancelled
WINDOW = 256  # responses that wait for the caller, and pieces that wait for gRPC

Outgoing = Callable[[], Request]  # made once the request's id is known


class Exchange:
    def __init__(
        self, model: str, *, text: Any, files: Mapping[str, Any], sampling: Mapping[str, Any], **others: Any
    ) -> None:
        given = {"audio": files["audio"], "text": text}
        self.live = {name: each for name, each in given.items() if isinstance(each, Iterator | AsyncIterator)}
        if sampling.get("input_open") and not self.live:
            raise TypeError("for live input, give an iterator as `text` or `audio`")
        self.request = _requests.generation(
            model,
            text=None if "text" in self.live else text,
            files={name: each for name, each in files.items() if name not in self.live},
            sampling={**sampling, "acknowledge": True, "input_open": bool(self.live) or None},
            **others,
        )
        self.request_id: str | None = None
        self._model, self._shows_acceptance = model, sampling.get("acknowledge")
        self._instance: str | None = None
        self._interactions: list[str] = []  # that have no answer yet
        self._done = False

    @property
    def over(self) -> bool:
        return self._done and not self._interactions

    def read(self, message: Any) -> Response | None:
        """What the caller should see of it."""
        response = _responses.unpack(message, self._model)
        event = response.event
        match event["type"]:
            case "accepted":
                self.request_id, self._instance = event["request_id"], event["instance"]
                return response if self._shows_acceptance else None
            case "pong" if event["instance"] != self._instance:
                raise _errors.StageUnavailableError(f"{self._model} went down, and has lost this request")
            case "ok" | "error" if event.get("event_id") in self._interactions:
                self._interactions.remove(event["event_id"])
                event |= {"request_id": self.request_id, "index": 0}
            case "ok" | "error" | "pong" | "abort_result":
                return None  # a piece that is refused fails the request too
            case "done":
                self._done |= response.final
        return response

    def ping(self) -> Request:
        return _requests.control(self._model, {"type": "ping"})

    def abort(self) -> Request:
        return _requests.control(self._model, {"type": "abort", "request_ids": [self.request_id]})

    def update(self, name: str, piece: Any) -> Outgoing:
        tensors = _requests.piece_of(name, piece)
        return lambda: self._about({"type": "streaming_update"}, **tensors)

    def final(self) -> Request:
        return self._about({"type": "streaming_update", "final": True})

    def interaction(self, prompt: str, event_id: str | None) -> tuple[str, Outgoing]:
        if self.over:
            raise _errors.TooLateError("the request has ended")
        self._interactions.append(event_id := event_id or secrets.token_hex(8))
        return event_id, lambda: self._about({"type": "interaction", "event_id": event_id, "prompt": prompt})

    def _about(self, message: dict[str, Any], **tensors: bytes) -> Request:
        return _requests.control(self._model, message | {"request_id": self.request_id}, **tensors)
