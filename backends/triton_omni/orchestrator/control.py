"""Control messages: requests about the server, not for its models."""

import secrets
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from triton_omni.orchestrator.flight import Replica
from triton_omni.orchestrator.output import Client, Response
from triton_omni.orchestrator.plan import Planner
from triton_omni.orchestrator.received import Received
from triton_omni.orchestrator.request import MAX_CHOICES
from triton_omni.pipeline.spec import Pipeline
from triton_omni.protocol.errors import RequestError, invalid
from triton_omni.protocol.messages import Describe, Description, Failed, FromStage, StageInfo
from triton_omni.protocol.params import unknown


def check_control(received: Received) -> None:
    message = received.json("control", dict[str, Any], 2**20)
    if message.get("type") != "describe":
        raise invalid(f"control: {unknown('type', message.get('type'), ['describe'])}")
    # Operators' clients send their token with every message.
    for key in message.keys() - {"type", "token"}:
        raise invalid(f"control: {unknown('key', key, ['type'])}")


def refuse(client: Client, error: RequestError) -> None:
    client.send(Response({"type": "error", "status": error.status.value, "message": str(error)}, final=True))


class Survey:
    """Answers `describe`, from the pipeline and from one replica of each stage."""

    def __init__(self, pipeline: Pipeline, planner: Planner, replicas: Mapping[str, Replica], client: Client):
        self.id = secrets.token_hex(16)
        self.over = False
        self.deadline = time.monotonic() + 60
        self._pipeline, self._planner, self._client = pipeline, planner, client
        self._infos: dict[str, StageInfo] = {}
        for replica in replicas.values():
            replica.send(Describe(self.id))

    def hear(self, stage: str, message: FromStage) -> None:
        if isinstance(message, Failed):
            self.fail(RequestError(message.status, f"{stage}: {message.message}"))
        elif isinstance(message, Description):
            self._infos[stage] = message.info
            if len(self._infos) == len(self._pipeline.stages):
                self.over = True
                self._client.send(Response(self._description(), final=True))

    def fail(self, error: RequestError) -> None:
        self.over = True
        refuse(self._client, error)

    def abort(self) -> None:
        self.over = True

    def _description(self) -> dict[str, Any]:
        pipeline = self._pipeline
        infos = {name: self._infos[name] for name in pipeline.stages}
        request_limits = msgspec.structs.asdict(pipeline.limits) | {"max_n": MAX_CHOICES}
        inputs = {
            each
            for name, info in infos.items()
            for each in self._planner.inputs[name]
            if info.inputs is None or each in info.inputs
        }
        gives = {m: name for m, name in self._planner.givers.items() if m in (infos[name].gives or [m])}
        return {
            "type": "description",
            "name": pipeline.name,
            "models": {name: pipeline.model_of(name) for name in infos},
            "inputs": [name for name in ("text", "audio", "image", "video", "mask") if name in inputs],
            "modalities": list(gives),
            "voices": [voice for info in infos.values() for voice in info.voices],
            "sample_rate": next((info.sample_rate for info in infos.values() if info.sample_rate), None),
            "adapters": [adapter for info in infos.values() for adapter in info.adapters],
            "limits": {pipeline.name: request_limits} | {name: info.limits for name, info in infos.items()},
            "stages": {
                name: {
                    "kind": pipeline.stages[name].kind,
                    "from": pipeline.stages[name].source,
                    "gives": [modality for modality, giver in gives.items() if giver == name],
                    "device": info.device,
                    "dtype": info.dtype,
                    "replicas": len(pipeline.stages[name].placement),
                }
                for name, info in infos.items()
            },
        }
