"""What a client receives."""

from dataclasses import dataclass
from typing import Any, Protocol

from triton_omni.protocol.errors import RequestError
from triton_omni.protocol.messages import Audio, Data, Text, Transcript


@dataclass(frozen=True)
class Response:
    event: dict[str, Any]
    text: str | None = None
    audio: bytes | None = None  # float32 samples
    final: bool = False


class Client(Protocol):
    """Neither call blocks. A client gets one final response, or one error, and nothing after it."""

    def send(self, response: Response) -> None: ...

    def fail(self, error: RequestError) -> None: ...


class Output:
    """Passes data on as events or, without streaming, gathers it for `done`."""

    def __init__(self, client: Client, request_id: str, modalities: frozenset[str], stream: bool) -> None:
        self.client = client
        self._id, self._stream = request_id, stream
        self._text: list[str] | None = [] if "text" in modalities and not stream else None
        self._audio: list[bytes] = []
        self._gathered: dict[str, Any] = {}  # fields for `done`
        self.audio_seconds = 0.0

    def add(self, data: Data) -> None:
        match data:
            case Text() if self._text is not None:
                self._text.append(data.text)
            case Text():
                self.client.send(Response(self._event("text"), text=data.text))
            case Transcript() if self._stream:
                self.client.send(Response(self._event("transcript", text=data.text)))
            case Transcript():
                self._gathered["transcript"] = data.text
            case Audio():
                self.audio_seconds += data.samples.shape[0] / data.sample_rate
                samples, form = bytes(data.samples.data), {"sample_rate": data.sample_rate, "channels": 1}
                if self._stream:
                    self.client.send(Response(self._event("audio", **form), audio=samples))
                else:
                    self._audio.append(samples)
                    self._gathered |= form

    def done(self, **summary: Any) -> None:
        text = None if self._text is None else "".join(self._text)
        event = self._event("done", **summary, **self._gathered)
        self.client.send(Response(event, text, b"".join(self._audio) or None, final=True))

    def _event(self, kind: str, **fields: Any) -> dict[str, Any]:
        return {"type": kind, "request_id": self._id, "index": 0, **fields}
