"""All that is under way, and where each message belongs. It has no thread and does no I/O."""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence

from triton_omni.orchestrator.control import Survey, check_control, refuse
from triton_omni.orchestrator.flight import Flight, Replica
from triton_omni.orchestrator.output import Client
from triton_omni.orchestrator.plan import Planner
from triton_omni.orchestrator.received import Received
from triton_omni.orchestrator.request import parse_request
from triton_omni.pipeline.spec import Pipeline
from triton_omni.protocol.errors import RequestError, Status
from triton_omni.protocol.kinds import Catalog
from triton_omni.protocol.messages import FromStage


class Router:
    def __init__(
        self, pipeline: Pipeline, catalog: Catalog, replicas: Mapping[str, Sequence[Replica]]
    ) -> None:
        self._pipeline, self._replicas = pipeline, replicas
        self._planner = Planner(pipeline, catalog)
        self._lock = threading.Lock()
        self._open: dict[str, Flight | Survey] = {}

    def submit(self, received: Received, client: Client) -> str | None:
        """The id by which to cancel it, unless it was refused."""
        is_control = "control" in received.strings
        work: Flight | Survey
        try:
            if is_control:
                check_control(received)
                with self._lock:
                    work = Survey(self._pipeline, self._planner, self._least_loaded(self._replicas), client)
                    self._open[work.id] = work
            else:
                request = parse_request(received, self._pipeline)
                tasks = self._planner.plan(request)
                with self._lock:
                    work = Flight(request, tasks, self._least_loaded(tasks), client)
                    self._open[work.id] = work
        except RequestError as error:
            refuse(client, error) if is_control else client.fail(error)
            return None
        return work.id

    def hear(self, stage: str, messages: Iterable[FromStage]) -> None:
        with self._lock:
            for message in messages:
                if work := self._open.get(message.job.partition("/")[0]):
                    work.hear(stage, message)
                    if work.over:
                        del self._open[work.id]

    def cancel(self, work_id: str) -> None:
        """For a client that has gone: it is told nothing more."""
        with self._lock:
            if work := self._open.pop(work_id, None):
                work.abort()

    def expire(self) -> None:
        now = time.monotonic()
        with self._lock:
            for work in [work for work in self._open.values() if now > work.deadline]:
                self._open.pop(work.id).fail(
                    RequestError(Status.DEADLINE_EXCEEDED, "the request ran out of time")
                )

    def _least_loaded(self, stages: Iterable[str]) -> dict[str, Replica]:
        return {name: min(self._replicas[name], key=lambda replica: replica.load) for name in stages}
