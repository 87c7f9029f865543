"""The `omni` model: Triton's requests go to the router, and its links reach the stages by BLS."""

import json
import logging
import threading
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from triton_omni.orchestrator.link import Link
from triton_omni.orchestrator.output import Response
from triton_omni.orchestrator.received import Received
from triton_omni.orchestrator.router import Router
from triton_omni.pipeline.spec import Pipeline
from triton_omni.protocol.errors import RequestError, Status
from triton_omni.protocol.kinds import Catalog
from triton_omni.protocol.wire import Packet
from triton_omni.triton.stub import ANSWER, CALL, FINAL, error_response, to_packet, to_tensors
from triton_omni.triton.tokens import stage_token

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
# Triton 2.51's gRPC front end can crash when a cancellation meets the final response. Clients cancel in
# answer to a response, so the final one waits until the answer to the one before would have come.
_SETTLE_SECONDS = 0.01

_Outbox = SimpleQueue["tuple[_Client, Response | RequestError] | None"]


class _Client:
    def __init__(self, request: Any, outbox: _Outbox) -> None:
        self.sender = request.get_response_sender()
        self.work: str | None = None
        self.closed = False
        self.settled_at = 0.0
        self._outputs = set(request.requested_output_names())
        self._outbox = outbox

    def send(self, response: Response) -> None:
        self._outbox.put((self, response))

    def fail(self, error: RequestError) -> None:
        self._outbox.put((self, error))

    def write(self, item: Response | RequestError) -> None:
        if isinstance(item, RequestError):
            self.closed = True
            self.sender.send(error_response(item), FINAL)
            return
        arrays = {"event": np.array([msgspec.json.encode(item.event)], object)}
        for modality, data in item.outputs.items():
            numbers = modality in ("audio", "latents")
            arrays[f"{modality}_output"] = (
                np.frombuffer(data, np.float32) if numbers else np.array([data], object)
            )
        # Building an output that the client did not ask for crashes the stub of Triton 2.51.
        tensors = [pb_utils.Tensor(name, array) for name, array in arrays.items() if name in self._outputs]
        self.closed, self.settled_at = item.final, time.monotonic() + _SETTLE_SECONDS
        if tensors or item.final:
            self.sender.send(pb_utils.InferenceResponse(tensors), FINAL if item.final else 0)


class OmniModel:
    def __init__(self, pipeline: Pipeline, catalog: Catalog) -> None:
        token = stage_token()
        links: dict[str, list[Link]] = defaultdict(list)
        self._router = Router(pipeline, catalog, links)
        for replica in pipeline.replicas():
            deliver = partial(self._router.hear, replica.stage)
            links[replica.stage].append(Link(partial(_call, replica.name), token, deliver))
        self._links = [link for replicas in links.values() for link in replicas]
        self._outbox: _Outbox = SimpleQueue()
        self._clients: set[_Client] = set()
        self._held: dict[_Client, Response | RequestError] = {}  # final responses
        self._writer = threading.Thread(target=self._write_all, daemon=True)
        self._writer.start()

    def accept(self, request: Any) -> None:
        client = _Client(request, self._outbox)
        try:
            client.work = self._router.submit(_received(request), client)
        except Exception as error:
            log.exception("could not start a request")
            client.fail(RequestError(Status.INTERNAL, f"{type(error).__name__}: {error}"))
        self._clients.add(client)

    def close(self) -> None:
        for client in list(self._clients):
            client.fail(RequestError(Status.STAGE_UNAVAILABLE, "the server is stopping"))
        self._outbox.put(None)
        self._writer.join()
        for link in self._links:
            link.close()

    def _write_all(self) -> None:
        """One thread sends and polls, so that a sender is never touched after its final response."""
        next_poll = 0.0
        while True:
            wake = min([next_poll, *(client.settled_at for client in self._held)])
            with suppress(Empty):
                if (queued := self._outbox.get(timeout=max(0, wake - time.monotonic()))) is None:
                    break
                client, item = queued
                if isinstance(item, RequestError) or item.final:
                    self._held.setdefault(client, item)
                elif client not in self._held:
                    self._write(client, item)
            now = time.monotonic()
            for client in [client for client in self._held if client.settled_at <= now]:
                self._write(client, self._held.pop(client))
            if now >= next_poll:
                self._poll()
                next_poll = now + _POLL_SECONDS
        for client, item in self._held.items():
            self._write(client, item)

    def _write(self, client: _Client, item: Response | RequestError) -> None:
        if client.closed:
            return
        try:
            client.write(item)
        except pb_utils.TritonModelException as error:  # as when /dev/shm is full
            log.exception("could not answer a client")
            self._drop(client, error_response(RequestError(Status.INTERNAL, str(error))))

    def _poll(self) -> None:
        self._router.expire()
        for link in self._links:
            link.watch()
        for client in list(self._clients):
            # Triton passes a client's cancellation on to no BLS call, and has no callback for it.
            if not client.closed and client.sender.is_cancelled():
                cancelled = pb_utils.TritonError("cancelled", pb_utils.TritonError.CANCELLED)
                self._drop(client, pb_utils.InferenceResponse(error=cancelled))
            if client.closed:
                self._clients.remove(client)

    def _drop(self, client: _Client, last_response: Any) -> None:
        client.closed = True
        if client.work:
            self._router.cancel(client.work)
        with suppress(pb_utils.TritonModelException):
            client.sender.send(last_response, FINAL)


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
