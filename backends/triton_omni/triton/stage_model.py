"""A stage as a Triton model: calls go to its worker, and what the worker makes goes to whoever listens."""

import logging
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_omni.engines.worker import Worker
from triton_omni.pipeline.checks import one_gpu_only
from triton_omni.pipeline.spec import Pipeline
from triton_omni.protocol import wire
from triton_omni.protocol.errors import RequestError, SetupError
from triton_omni.protocol.kinds import Catalog
from triton_omni.protocol.messages import FromStage
from triton_omni.triton.stub import ANSWER, CALL, FINAL, error_response, native_path, to_packet, to_tensors
from triton_omni.triton.tokens import stage_token

log = logging.getLogger(__name__)

# A BLS iterator keeps every response that it has yielded, so a listening call ends after this much.
_MOST_RESPONSES, _MOST_BYTES = 256, 8 * 2**20


@dataclass
class _Listener:
    sender: Any
    responses: int = 0
    size: int = 0
    last_sent: float = 0.0


@dataclass
class _Caller:
    waiting: list[FromStage] = field(default_factory=list)
    listeners: list[_Listener] = field(default_factory=list)  # all but the newest are to be closed

    def is_due(self) -> bool:
        if not self.listeners:
            return False
        return bool(self.waiting) or time.monotonic() - self.listeners[0].last_sent >= wire.HEARTBEAT_SECONDS


class StageModel:
    def __init__(self, pipeline: Pipeline, stage: str, catalog: Catalog, args: dict[str, str]) -> None:
        if args["model_instance_kind"] == "MODEL":
            raise SetupError(one_gpu_only(stage))
        device = f"cuda:{args['model_instance_device_id']}" if args["model_instance_kind"] == "GPU" else "cpu"
        config = pipeline.config_of(stage, device)
        config = replace(config, model=native_path(config.model))
        load = catalog[pipeline.stages[stage].kind].function("load")
        self._token = stage_token()
        self._changed = threading.Condition()
        self._callers: dict[str, _Caller] = defaultdict(_Caller)
        self._closed = False
        self._worker = Worker(lambda: load(config), device, self._queue)
        self._sender = threading.Thread(target=self._send_all, daemon=True)
        self._sender.start()

    def accept(self, request: Any) -> None:
        """Every call is answered at once, because it holds one of Triton's BLS threads until then."""
        sender = request.get_response_sender()
        try:
            call = wire.decode_call(to_packet(CALL, request.inputs()), self._token)
        except RequestError as error:
            sender.send(error_response(error), FINAL)
            return
        if call.messages:
            self._worker.submit(call.caller, call.messages)
        if not call.listen:
            sender.send(flags=FINAL)
            return
        with self._changed:
            self._callers[call.caller].listeners.append(_Listener(sender))
            self._changed.notify()

    def close(self) -> None:
        self._worker.close()
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._sender.join()
        for caller in self._callers.values():
            for listener in caller.listeners:
                listener.sender.send(flags=FINAL)

    def _queue(self, caller: str, messages: list[FromStage]) -> None:
        with self._changed:
            self._callers[caller].waiting += messages
            self._changed.notify()

    def _send_all(self) -> None:
        while not self._closed:
            with self._changed:
                due = [caller for caller in self._callers.values() if caller.is_due()]
                if not due:
                    self._changed.wait(wire.HEARTBEAT_SECONDS / 4)
            for caller in due:
                self._send(caller)

    def _send(self, caller: _Caller) -> None:
        with self._changed:
            listener, replaced = caller.listeners[0], len(caller.listeners) > 1
            messages: list[FromStage] = []
            if not replaced:
                messages, caller.waiting = caller.waiting, []
        packet = wire.encode(messages)
        # A heartbeat ends the call: Triton waits for open calls when it stops, and a caller with jobs calls again.
        idle = not messages and listener.responses > 0
        listener.responses += 1
        listener.size += len(packet.message) + len(packet.payload)
        listener.last_sent = time.monotonic()
        last = replaced or idle or listener.responses >= _MOST_RESPONSES or listener.size >= _MOST_BYTES
        try:
            listener.sender.send(pb_utils.InferenceResponse(to_tensors(ANSWER, packet)), FINAL if last else 0)
        except pb_utils.TritonModelException:
            log.exception("could not answer the orchestrator")
            last = True
        if last:
            with self._changed:
                caller.listeners.remove(listener)
