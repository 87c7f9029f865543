"""Whoever sent a request or a control message."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from triton_omni.protocol.errors import RequestError


@dataclass(frozen=True)
class Response:
    event: dict[str, Any]
    outputs: Mapping[str, bytes] = field(default_factory=dict)  # by modality: UTF-8, float32 or a file
    final: bool = False


class Client(Protocol):
    """Neither call blocks. Whatever comes after a final response, or after an error, is dropped."""

    def send(self, response: Response) -> None: ...

    def fail(self, error: RequestError) -> None: ...


def answer(client: Client, event_type: str, **fields: Any) -> None:
    """To a control message."""
    client.send(Response({"type": event_type, **fields}, final=True))


def refuse(client: Client, error: RequestError, **fields: Any) -> None:
    answer(client, "error", status=error.status.value, message=str(error), **fields)
