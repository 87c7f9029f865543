"""Which stages a request needs, and what each is asked for."""

from dataclasses import dataclass
from typing import Any

import msgspec

from triton_omni.orchestrator.request import Options, Request
from triton_omni.pipeline.spec import Pipeline
from triton_omni.protocol.errors import invalid
from triton_omni.protocol.kinds import Catalog
from triton_omni.protocol.messages import MODALITIES
from triton_omni.protocol.params import convert, unknown


@dataclass
class Task:
    """One stage's part in a request."""

    params: dict[str, Any]
    inputs: frozenset[str]  # what it reads of the request
    takes: frozenset[str]  # what it reads of its source
    wants: frozenset[str] = frozenset()
    source: str | None = None


class Planner:
    def __init__(self, pipeline: Pipeline, catalog: Catalog) -> None:
        self._stages = pipeline.stages
        self._kinds = {name: catalog[stage.kind] for name, stage in pipeline.stages.items()}
        self.givers = {m: name for m in MODALITIES for name, kind in self._kinds.items() if m in kind.gives}
        self.inputs = sorted(set().union(*(kind.inputs for kind in self._kinds.values())), reverse=True)

    def plan(self, request: Request) -> dict[str, Task]:
        """In the pipeline's order. Stages that the modalities do not need are left out."""
        for name in request.stages:
            if name not in self._stages:
                raise invalid(f"sampling_parameters: {unknown('stage', name, self._stages)}")
        tasks = {
            name: Task(self._params(name, request), k.inputs, k.takes) for name, k in self._kinds.items()
        }
        present = {"text", *(media.modality for media in request.media)}

        def can_run(name: str) -> bool:
            return not tasks[name].inputs or bool(tasks[name].inputs & present)

        for modality in request.modalities:
            if modality not in self.givers:
                raise invalid(f"modalities: {unknown('modality', modality, self.givers)}")
            name = self.givers[modality]
            if not can_run(name):
                raise invalid(
                    f"modalities: {modality} needs {' or '.join(tasks[name].inputs)} in the request"
                )
            tasks[name].wants |= {modality}
            while (source := self._stages[name].source) and can_run(source):
                tasks[name].source = source
                tasks[source].wants |= tasks[name].takes
                name = source
        tasks = {name: task for name, task in tasks.items() if task.wants}
        for modality in present - {"text"}:
            if not any(modality in task.inputs for task in tasks.values()):
                raise invalid(f"this pipeline takes no {modality} input")
        return tasks

    def _params(self, name: str, request: Request) -> dict[str, Any]:
        kind = self._kinds[name]
        params = dict(self._stages[name].defaults)
        flat = request.flat if name == self.givers.get("text", next(iter(self._stages))) else {}
        for where, asked, also_known in (
            ("sampling_parameters", flat, Options.__struct_fields__),
            (f"sampling_parameters: stages.{name}", request.stages.get(name, {}), ()),
        ):
            params |= {key: value for key, value in asked.items() if value is not None}
            try:
                checked = convert(params, kind.params, also_known)
            except ValueError as error:
                raise invalid(f"{where}: {error}") from None
        try:
            return msgspec.msgpack.decode(msgspec.msgpack.encode(checked))
        except (
            OverflowError,
            RecursionError,
            UnicodeError,
        ) as error:  # the link would fail on it, with others
            raise invalid(f"sampling_parameters: {error}") from None
