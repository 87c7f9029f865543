"""A Llama, Qwen2 or Qwen3 chat model as a thinker."""

from pathlib import Path

from transformers import AutoConfig

from triton_omni.engines.decoder.limits import Limits
from triton_omni.engines.hub import fetch_checkpoint
from triton_omni.engines.placement import Placement
from triton_omni.engines.thinker.model import LanguageModel, generation_defaults
from triton_omni.engines.thinker.prompt import ChatTokenizer
from triton_omni.engines.thinker.stage import Thinker
from triton_omni.engines.weights import Checkpoint, Weights
from triton_omni.protocol.kinds import StageConfig


def fetch(model: str) -> Path:
    return fetch_checkpoint(model, ["llama", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"])


def load(stage: StageConfig) -> Thinker:
    folder = fetch(stage.model)
    config, tokenizer = AutoConfig.from_pretrained(folder), ChatTokenizer(folder)
    defaults, stop_tokens = generation_defaults(folder)
    if tokenizer.eos is not None:
        stop_tokens |= {tokenizer.eos}
    weights = Weights(Checkpoint(folder, ("",)))
    place = Placement.choose(stage, weights["model.embed_tokens.weight"].dtype)
    model = LanguageModel(config, weights, place, stop_tokens)
    return Thinker(model, tokenizer, defaults, Limits.choose(stage, config, model.transformer))


def write_tiny(folder: Path) -> None:
    from triton_omni.models.chat.tiny import write_chat_model

    write_chat_model(folder)
