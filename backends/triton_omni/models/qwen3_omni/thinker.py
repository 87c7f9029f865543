"""Qwen3-Omni's thinker, for text input."""

from functools import partial

from triton_omni.engines.decoder.limits import Limits
from triton_omni.engines.placement import Placement
from triton_omni.engines.thinker.model import LanguageModel, generation_defaults
from triton_omni.engines.thinker.prompt import ChatTokenizer
from triton_omni.engines.thinker.stage import Thinker
from triton_omni.models.qwen3_omni.checkpoint import fetch_part, open_part
from triton_omni.models.qwen3_omni.checkpoint import write_tiny as write_tiny
from triton_omni.protocol.kinds import StageConfig

fetch = partial(fetch_part, "thinker")


def load(stage: StageConfig) -> Thinker:
    folder = fetch(stage.model)
    config, weights = open_part("thinker", folder)
    text, tokenizer = config.thinker_config.text_config, ChatTokenizer(folder)
    place = Placement.choose(stage, weights["model.embed_tokens.weight"].dtype)
    model = LanguageModel(text, weights, place, frozenset({config.im_end_token_id}))
    return Thinker(
        model,
        tokenizer,
        generation_defaults(folder)[0],
        Limits.choose(stage, text, model.transformer),
        tap=config.talker_config.accept_hidden_layer,
        # The talker needs these three rows, and would otherwise download a shard of the thinker for them.
        markers=(config.tts_bos_token_id, config.tts_eos_token_id, config.tts_pad_token_id),
    )
