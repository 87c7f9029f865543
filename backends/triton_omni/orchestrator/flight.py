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
    Text,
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
    """A request's `n` choices run side by side, on the same replicas. If one fails, all do."""

    def __init__(
        self, request: Request, tasks: Mapping[str, Task], replicas: Mapping[str, Replica], client: Client
    ) -> None:
        self.id = secrets.token_hex(16)
        self.over = False
        self.deadline = time.monotonic() + DEADLINE_SECONDS
        self._client = client
        self._choices = {
            (job := f"{self.id}/{index}"): _Choice(
                job,
                (request.seed + index) % 2**63,
                request,
                tasks,
                replicas,
                Output(client, self.id, index, request),
            )
            for index in range(request.choices)
        }

    def hear(self, stage: str, message: FromStage) -> None:
        choice = self._choices[message.job]
        if isinstance(message, Failed):
            # A client's own mistake reads the same whichever stage found it.
            where = f"{stage}: " if message.status >= 500 else ""
            self.fail(RequestError(message.status, where + message.message))
        elif isinstance(message, Finished):
            choice.finish(stage, message)
            if choice.complete:
                self.over = all(each.complete for each in self._choices.values())
                choice.output.done(choice.summary(), final=self.over)
        elif isinstance(message, Data):
            choice.forward(stage, message)

    def fail(self, error: RequestError) -> None:
        self.abort()
        self._client.fail(error)

    def abort(self) -> None:
        self.over = True
        for choice in self._choices.values():
            choice.abort()


class _Choice:
    """Every stage starts at once, and gets its source's data as soon as it is made."""

    def __init__(
        self,
        job: str,
        seed: int,
        request: Request,
        tasks: Mapping[str, Task],
        replicas: Mapping[str, Replica],
        output: Output,
    ) -> None:
        self.output = output
        self._job, self._modalities = job, request.modalities
        self._arrived = time.monotonic()
        self._legs = {name: _Leg(task, replicas[name]) for name, task in tasks.items()}
        for name, task in tasks.items():
            turns = request.turns if "text" in task.inputs else ()
            media = tuple(each for each in request.media if each.modality in task.inputs)
            wants = task.wants | {"progress"} if request.stream else task.wants
            fed = task.source is not None
            tools = request.tools if turns else None
            replicas[name].send(
                Start(
                    job, wants, task.params, seed, DEADLINE_SECONDS, fed, turns, media, task.companion, tools
                )
            )

    @property
    def complete(self) -> bool:
        return all(leg.finished for leg in self._legs.values())

    def forward(self, stage: str, data: Data) -> None:
        leg, stream = self._legs[stage], stream_of(data)
        # Where a stage writes for the client, that is its output, not the spans that go ahead of it.
        if leg.first_output_ms is None and (
            stream in self._modalities or not leg.task.wants & self._modalities
        ):
            leg.first_output_ms = self._now_ms()
        for fed in self._fed_by(stage):
            if stream in fed.task.takes and (not isinstance(data, Text) or data.spoken):
                fed.replica.send(data)
        if ("text" if stream == "reasoning" else stream) in self._modalities or stream in (
            "progress",
            "tool_call",
        ):
            self.output.add(data)

    def finish(self, stage: str, message: Finished) -> None:
        self._legs[stage].finished, self._legs[stage].end_ms = message, self._now_ms()
        for fed in self._fed_by(stage):
            fed.replica.send(InputEnd(self._job))

    def abort(self) -> None:
        for leg in self._legs.values():
            if not leg.finished:
                leg.replica.send(Abort(self._job))

    def _fed_by(self, stage: str) -> list[_Leg]:
        return [leg for leg in self._legs.values() if leg.task.source == stage and not leg.finished]

    def _now_ms(self) -> float:
        return round(1000 * (time.monotonic() - self._arrived), 2)

    def summary(self) -> dict[str, Any]:
        ends = {name: (leg, leg.finished) for name, leg in self._legs.items() if leg.finished}
        reasons = {end.reason for _, end in ends.values()}
        thinkers = [end for leg, end in ends.values() if "text" in leg.task.inputs]
        return {
            "finish_reason": next(
                reason for reason in ("abort", "length", "tool_calls", "stop") if reason in reasons
            ),
            "usage": {
                "prompt_tokens": sum(end.prompt_tokens for end in thinkers),
                "completion_tokens": sum(end.completion_tokens for end in thinkers),
                "audio_seconds": self.output.audio_seconds,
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
