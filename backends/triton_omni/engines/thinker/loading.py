"""Opening a thinker's checkpoint, and its engine."""

import logging
from pathlib import Path

from transformers import AutoConfig

from triton_omni.engines.thinker.engine import Engine, Source
from triton_omni.engines.thinker.model import generation_defaults
from triton_omni.engines.thinker.native import NativeEngine
from triton_omni.engines.thinker.tokenizer import ChatTokenizer
from triton_omni.engines.vllm import release
from triton_omni.engines.weights import Checkpoint, Weights
from triton_omni.protocol.errors import SetupError
from triton_omni.protocol.kinds import StageConfig

log = logging.getLogger(__name__)


def read_source(folder: Path, tokenizer: ChatTokenizer) -> Source:
    """Of a checkpoint that is all one model."""
    stop_tokens = generation_defaults(folder)[1] | ({tokenizer.eos} if tokenizer.eos is not None else set())
    config = AutoConfig.from_pretrained(folder).get_text_config()
    return Source(folder, config, Weights(Checkpoint(folder, ("",))), stop_tokens)


def open_engine(stage: StageConfig, source: Source, chat: bool = True) -> Engine:
    """Without `chat`, only its `states` are used."""
    if stage.engine == "vllm" or (stage.engine == "auto" and stage.gpus and release.installed()):
        release.require()
        from triton_omni.engines.vllm.engine import VllmEngine

        return VllmEngine(stage, source, chat)
    if len(stage.gpus) > 1:
        raise SetupError("only vLLM runs a thinker on several GPUs; install it, or give `gpus` one")
    if stage.engine_args:
        log.warning("engine_args are for vLLM, and this thinker runs on the native engine")
    return NativeEngine(stage, source, chat)
