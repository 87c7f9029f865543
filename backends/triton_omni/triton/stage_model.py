"""A stage as a Triton model: calls go to its worker, and what the worker makes goes to whoever listens."""

import logging
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_omni.engines.worker import Worker
from triton_omni.pipeline.checks import check_spread
from triton_omni.pipeline.spec import Pipeline
from triton_omni.protocol import wire
from triton_omni.protocol.errors import RequestError
from triton_omni.protocol.kinds import Catalog
from triton_omni.protocol.messages import FromStage
from triton_omni.triton.stub import ANSWER, CALL, FINAL, error_response, native_path, to_packet, to_tensors
from triton_omni.triton.tokens import stage_token

log = logging.getLogger(__name__)


@dataclass
class _Caller:
    waiting: list[FromStage] = field(default_factory=list)
    listener: Any = None  # the response sender of its listening call
    heartbeat_at: float = 0.0


class StageModel:
    def __init__(self, pipeline: Pipeline, stage: str, catalog: Catalog, args: dict[str, str]) -> None:
        gpus = [int(args["model_instance_device_id"])] if args["model_instance_kind"] == "GPU" else []
        if args["model_instance_kind"] == "MODEL":
            replica = next(each for each in pipeline.replicas() if each.name == args["model_name"])
            check_spread(pipeline, replica)
            gpus = replica.gpus
        config = pipeline.config_of(stage, gpus)
        config = replace(config, model=native_path(config.model))
        if loras := config.options.get("loras"):
            config.options["loras"] = {name: native_path(source) for name, source in loras.items()}
        load = catalog[pipeline.stages[stage].kind].function("load")
        self._token = stage_token()
        self._changed = threading.Condition()
        self._callers: dict[str, _Caller] = defaultdict(_Caller)
        self._closed = False
        self._worker = Worker(lambda: load(config), config.device, self._queue)
        self._sender = threading.Thread(target=self._send_all, daemon=True)
        self._sender.start()

    def accept(self, request: Any) -> None:
        sender = request.get_response_sender()
        try:
            call = wire.decode_call(to_packet(CALL, request.inputs()), self._token)
        except RequestError as error:
            sender.send(error_response(error), FINAL)
            return
        if call.messages:
            self._worker.submit(call.caller, call.messages)
        if call.listen:
            with self._changed:
                caller = self._callers[call.caller]
                sender, caller.listener = caller.listener, sender  # one that it gave up on is answered now
                caller.heartbeat_at = time.monotonic() + wire.HEARTBEAT_SECONDS
                self._changed.notify()
        if sender:
            _answer(sender, [])

    def close(self) -> None:
        self._worker.close()
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._sender.join()
        for caller in self._callers.values():
            if caller.listener:
                _answer(caller.listener, [])

    def _queue(self, caller: str, messages: list[FromStage]) -> None:
        with self._changed:
            self._callers[caller].waiting += messages
            self._changed.notify()

    def _send_all(self) -> None:
        while not self._closed:
            due = []
            with self._changed:
                for caller in self._callers.values():
                    if caller.listener and (caller.waiting or time.monotonic() >= caller.heartbeat_at):
                        due.append((caller.listener, caller.waiting))
                        caller.listener, caller.waiting = None, []
                if not due:
                    self._changed.wait(wire.HEARTBEAT_SECONDS / 4)
            for sender, messages in due:
                _answer(sender, messages)


def _answer(sender: Any, messages: list[FromStage]) -> None:
    try:
        sender.send(pb_utils.InferenceResponse(to_tensors(ANSWER, wire.encode(messages))), FINAL)
    except pb_utils.TritonModelException:
        log.exception("could not answer the orchestrator")
