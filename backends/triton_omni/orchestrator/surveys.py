"""What `describe` and `status` say."""

from collections.abc import Container
from typing import Any

import msgspec

from triton_omni.orchestrator.plan import Planner
from triton_omni.orchestrator.replicas import Replica, Replicas, takes_jobs
from triton_omni.orchestrator.request import MAX_CHOICES
from triton_omni.pipeline.spec import Pipeline
from triton_omni.protocol.errors import unavailable
from triton_omni.protocol.messages import StageInfo


def description(pipeline: Pipeline, planner: Planner, replicas: Replicas) -> dict[str, Any]:
    infos = {name: _info(name, each) for name, each in replicas.of.items()}
    request_limits = msgspec.structs.asdict(pipeline.limits) | {"max_n": MAX_CHOICES}
    inputs = {
        each
        for name, info in infos.items()
        for each in planner.inputs[name]
        if info.inputs is None or each in info.inputs
    }
    gives = {m: name for m, name in planner.givers.items() if m in (infos[name].gives or [m])}
    return {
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
                "replicas": len(replicas.of[name]),
            }
            for name, info in infos.items()
        },
    }


def _info(stage: str, replicas: list[Replica]) -> StageInfo:
    for replica in sorted(replicas, key=takes_jobs, reverse=True):
        if replica.info:
            return replica.info
    raise unavailable(f"{stage}: {replicas[0].cause if replicas else 'it has no replica'}")


def stage_status(replicas: Replicas, operations: Container[str]) -> dict[str, Any]:
    return {
        stage: [
            {
                "name": replica.name,
                "ready": takes_jobs(replica),
                "state": replica.state,
                "cause": replica.cause if replica.state == "down" else None,
                "active_requests": sum(
                    work not in operations for work in {job.partition("/")[0] for job in replica.jobs}
                ),
            }
            for replica in each
        ]
        for stage, each in replicas.of.items()
    }
