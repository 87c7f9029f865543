"""A stage as a Triton model."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_omni.engines.host import Host
from triton_omni.pipeline.checks import check_spread
from triton_omni.pipeline.spec import Pipeline
from triton_omni.protocol.errors import RequestError
from triton_omni.protocol.kinds import Catalog
from triton_omni.protocol.wire import Packet
from triton_omni.triton.stub import ANSWER, CALL, FINAL, error_response, native_path, to_packet, to_tensors
from triton_omni.triton.tokens import stage_token
from triton_omni.triton.watch import heart_of

log = logging.getLogger(__name__)


class StageModel:
    ready = True  # a stage that is asleep must still be reached, to be woken

    def __init__(self, pipeline: Pipeline, stage: str, catalog: Catalog, args: dict[str, str]) -> None:
        gpus = [int(args["model_instance_device_id"])] if args["model_instance_kind"] == "GPU" else []
        if args["model_instance_kind"] == "MODEL":
            replica = next(each for each in pipeline.replicas() if each.name == args["model_name"])
            check_spread(pipeline, replica)
            gpus = replica.gpus
        config = pipeline.config_of(stage, gpus)
        config = replace(config, model=native_path(config.model))
        load = partial(catalog[pipeline.stages[stage].kind].function("load"), config)
        beat = heart_of(args["model_name"])
        self._host = Host(load, config.device, stage_token(), pipeline.limits.max_step_seconds, beat)

    def accept(self, request: Any) -> None:
        sender = request.get_response_sender()
        try:
            self._host.call(to_packet(CALL, request.inputs()), partial(_answer, sender))
        except RequestError as error:
            sender.send(error_response(error), FINAL)

    def close(self) -> None:
        self._host.close()


def _answer(sender: Any, packet: Packet) -> None:
    try:
        sender.send(pb_utils.InferenceResponse(to_tensors(ANSWER, packet)), FINAL)
    except pb_utils.TritonModelException:  # the orchestrator takes the silence for a fault
        log.exception("could not answer the orchestrator")
