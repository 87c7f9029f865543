"""The `omni` model: Triton's requests go to the router, and its links reach the stages by BLS."""

import json
import math
from functools import partial
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_omni.orchestrator.link import Link
from triton_omni.orchestrator.received import Received
from triton_omni.orchestrator.router import Router
from triton_omni.pipeline.spec import Pipeline
from triton_omni.protocol.errors import as_request_error
from triton_omni.protocol.kinds import Catalog
from triton_omni.protocol.wire import Packet
from triton_omni.triton.clients import Clients
from triton_omni.triton.stub import ANSWER, CALL, to_packet, to_tensors
from triton_omni.triton.tokens import operator_token, stage_token
from triton_omni.triton.watch import Watch


class OmniModel:
    def __init__(self, pipeline: Pipeline, catalog: Catalog) -> None:
        self._name, self._watch = pipeline.name, Watch.of_server()
        self._router = router = Router(pipeline, catalog, operator_token())
        self._links: list[Link] = []
        for replica in pipeline.replicas():
            transport, deliver = partial(_call, replica.name), partial(router.hear, replica.stage)
            link = Link(replica.name, transport, stage_token(), deliver, pipeline.limits.max_buffer_bytes)
            router.replicas.of[replica.stage].append(link)
            self._links.append(link)
        self._clients = Clients(router.cancel, self._poll)
        self._clients.start()

    @property
    def ready(self) -> bool:
        return self._router.ready

    def accept(self, request: Any) -> None:
        client = self._clients.of(request)
        for link in self._links:
            link.meet(seconds=1)
        try:
            client.request_id = self._router.submit(_received(request), client)
        except Exception as error:
            client.fail(as_request_error(error))
        self._clients.open.add(client)

    def close(self) -> None:
        self._clients.close()
        for link in self._links:
            link.close()

    def _poll(self) -> None:
        self._router.tick()
        for link in self._links:
            link.watch()
        if self._watch:
            if (closes_at := self._watch.closes_at) is not None:
                self._router.drain(closes_at)
            elif self._router.draining:  # `serve` knows the grace period
                self._watch.drain(math.inf)
            self._watch.beat(self._name, self._router.active + len(self._clients.open))


def _received(request: Any) -> Received:
    arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
    strings = {name: array.tolist() for name, array in arrays.items() if array.dtype != bool}
    stream = bool(arrays["stream"][0]) if "stream" in arrays else None
    return Received(strings, stream, json.loads(request.parameters() or "{}"))


def _call(model: str, packet: Packet) -> Packet:
    request = pb_utils.InferenceRequest(
        model_name=model,
        inputs=to_tensors(CALL, packet),
        requested_output_names=list(ANSWER),
        preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
    )
    response = request.exec()
    if response.has_error():
        raise ConnectionError(response.error().message())
    return to_packet(ANSWER, response.output_tensors())
