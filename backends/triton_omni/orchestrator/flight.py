"""One request on its way through the stages."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from triton_omni.orchestrator.output import Client, Output
from triton_omni.orchestrator.plan import Task
from triton_omni.orchestrator.request import Request
from triton_omni.protocol.errors import RequestError
from triton_omni.protocol.messages import (
    Abort,
    Data,
    Failed,
    Finished,
    FromStage,
    InputEnd,
    Start,
    ToStage,
    stream_of,
)

DEADLINE_SECONDS = 1800.0


class Replica(Protocol):
    @property
    def load(self) -> int:
        """Its open jobs."""

    def send(self, message: ToStage) -> None:
        """Does not block."""


@dataclass
class _Leg:
    task: Task
    replica: Replica
    first_output_ms: float | None = None
    end_ms: float = 0.0
    finished: Finished | None = None


class Flight:
    """Every stage starts at once, and gets its source's data as soon as it is made."""

    def __init__(
        self, request: Request, tasks: Mapping[str, Task], replicas: Mapping[str, Replica], client: Client
    ) -> None:
        self.id = secrets.token_hex(16)
        self.over = False
        self._arrived = time.monotonic()
        self.deadline = self._arrived + DEADLINE_SECONDS
        self._modalities = request.modalities
        self._output = Output(client, self.id, request.modalities, request.stream)
        self._legs = {name: _Leg(task, replicas[name]) for name, task in tasks.items()}
        for name, task in tasks.items():
            turns = request.turns if "text" in task.inputs else ()
            media = tuple(each for each in request.media if each.modality in task.inputs)
            fed = task.source is not None
            replicas[name].send(
                Start(self.id, task.wants, task.params, request.seed, DEADLINE_SECONDS, fed, turns, media)
            )

    def hear(self, stage: str, message: FromStage) -> None:
        leg = self._legs[stage]
        if isinstance(message, Failed):
            # A client's own mistake reads the same whichever stage found it.
            where = f"{stage}: " if message.status >= 500 else ""
            self.fail(RequestError(message.status, where + message.message))
        elif isinstance(message, Finished):
            leg.finished, leg.end_ms = message, self._now_ms()
            for fed in self._fed_by(stage):
                fed.replica.send(InputEnd(self.id))
            if all(each.finished for each in self._legs.values()):
                self.over = True
                self._output.done(**self._summary())
        elif isinstance(message, Data):
            stream = stream_of(message)
            # Where a stage writes for the client, that is its output, not the spans that go ahead of it.
            if leg.first_output_ms is None and (
                stream in self._modalities or not leg.task.wants & self._modalities
            ):
                leg.first_output_ms = self._now_ms()
            for fed in self._fed_by(stage):
                if stream in fed.task.takes:
                    fed.replica.send(message)
            if stream in self._modalities:
                self._output.add(message)

    def fail(self, error: RequestError) -> None:
        self.abort()
        self._output.client.fail(error)

    def abort(self) -> None:
        self.over = True
        for leg in self._legs.values():
            if not leg.finished:
                leg.replica.send(Abort(self.id))

    def _fed_by(self, stage: str) -> list[_Leg]:
        return [leg for leg in self._legs.values() if leg.task.source == stage and not leg.finished]

    def _now_ms(self) -> float:
        return round(1000 * (time.monotonic() - self._arrived), 2)

    def _summary(self) -> dict[str, Any]:
        ends = {name: (leg, leg.finished) for name, leg in self._legs.items() if leg.finished}
        reasons = {end.reason for _, end in ends.values()}
        thinkers = [end for leg, end in ends.values() if "text" in leg.task.inputs]
        return {
            "finish_reason": next(reason for reason in ("abort", "length", "stop") if reason in reasons),
            "usage": {
                "prompt_tokens": sum(end.prompt_tokens for end in thinkers),
                "completion_tokens": sum(end.completion_tokens for end in thinkers),
                "audio_seconds": self._output.audio_seconds,
            },
            "stages": {
                name: {
                    "finish_reason": end.reason,
                    "queued_ms": round(end.queued_ms, 2),
                    "start_ms": round(end.start_ms, 2),
                    "first_output_ms": leg.first_output_ms,
                    "end_ms": leg.end_ms,
                }
                for name, (leg, end) in ends.items()
            },
        }
