"""What a client receives."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from triton_omni.orchestrator.request import Request
from triton_omni.protocol.errors import RequestError
from triton_omni.protocol.messages import (
    Array,
    Audio,
    Data,
    Image,
    Latents,
    Progress,
    Reasoning,
    Text,
    ToolCall,
    Transcript,
    Video,
    stream_of,
)


@dataclass(frozen=True)
class Response:
    event: dict[str, Any]
    outputs: Mapping[str, bytes] = field(default_factory=dict)  # by modality: UTF-8, float32 or a file
    final: bool = False


class Client(Protocol):
    """Neither call blocks. A client gets one final response, or one error, and nothing after it."""

    def send(self, response: Response) -> None: ...

    def fail(self, error: RequestError) -> None: ...


class Output:
    """Passes one choice's data on as events or, without streaming, gathers it for `done`."""

    def __init__(self, client: Client, request_id: str, index: int, request: Request) -> None:
        self._client, self._request = client, request
        self._about = {"request_id": request_id, "index": index}
        self._fields: dict[str, Any] = {}
        self._pieces: dict[str, list[bytes]] = {}
        if "text" in request.modalities and not request.stream:
            self._pieces["text"] = []
        self.audio_seconds = 0.0

    def add(self, data: Data) -> None:
        if isinstance(data, Audio):
            self.audio_seconds += data.samples.shape[0] / (data.sample_rate * data.channels)
        fields, outputs = self._shown(data)
        if self._request.stream:
            self._client.send(Response({"type": stream_of(data), **self._about, **fields}, outputs))
            return
        match data:
            case Transcript() | Reasoning():
                self._fields[stream_of(data)] = self._fields.get(stream_of(data), "") + data.text
            case ToolCall():
                self._fields.setdefault("tool_calls", []).append(fields)
            case _:
                self._fields |= fields
        for modality, piece in outputs.items():
            self._pieces.setdefault(modality, []).append(piece)

    def done(self, summary: Mapping[str, Any], final: bool) -> None:
        outputs = {modality: b"".join(pieces) for modality, pieces in self._pieces.items()}
        self._client.send(
            Response({"type": "done", **self._about, **summary, **self._fields}, outputs, final)
        )

    def _shown(self, data: Data) -> tuple[dict[str, Any], dict[str, bytes]]:
        """The event's own fields, and its tensors."""
        match data:
            case Text():
                return {}, {"text": data.text.encode()}
            case Transcript() | Reasoning():
                return {"text": data.text}, {}
            case ToolCall():
                return {"id": data.id, "name": data.name, "arguments": data.arguments}, {}
            case Audio():
                form = {"sample_rate": data.sample_rate, "channels": data.channels}
                return form, {"audio": bytes(data.samples.data)}
            case Image():
                return {"width": data.width, "height": data.height}, {
                    "image": self._file(data.file, "image/png")
                }
            case Video():
                shape = {"width": data.width, "height": data.height, "frames": data.frames, "fps": data.fps}
                return shape, {"video": self._file(data.file, "video/mp4")}
            case Latents():
                return {"shape": data.values.shape}, {"latents": bytes(data.values.data)}
            case Progress():
                preview = {"image": self._file(data.preview, "image/png")} if data.preview else {}
                return {"step": data.step, "steps": data.steps}, preview
        raise TypeError(f"a {type(data).__name__} is not for a client")

    def _file(self, file: Array, media_type: str) -> bytes:
        if self._request.data_urls:
            return f"data:{media_type};base64,".encode() + base64.b64encode(file.data)
        return bytes(file.data)
