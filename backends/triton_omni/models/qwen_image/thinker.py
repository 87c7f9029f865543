"""Qwen-Image's text encoder as a thinker."""

from functools import partial

from transformers import AutoConfig

from triton_omni.engines.decoder.limits import Limits
from triton_omni.engines.placement import Placement
from triton_omni.engines.thinker.captions import Captioner, Recipe
from triton_omni.engines.thinker.model import LanguageModel, body_of, generation_defaults
from triton_omni.engines.thinker.prompt import ChatTokenizer
from triton_omni.engines.thinker.stage import Thinker
from triton_omni.engines.weights import Checkpoint, Weights
from triton_omni.models.qwen_image.checkpoint import MAX_CAPTION, fetch_part
from triton_omni.models.qwen_image.checkpoint import write_tiny as write_tiny
from triton_omni.protocol.kinds import StageConfig

# The model was trained on the last layer's states for exactly this, less the first 34 tokens.
TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
_TEMPLATE_TOKENS = 34

fetch = partial(fetch_part, ["text_encoder"])


def load(stage: StageConfig) -> Captioner:
    pipeline = fetch(stage.model)
    folder, tokenizer = pipeline / "text_encoder", ChatTokenizer(pipeline / "tokenizer")
    config, weights = AutoConfig.from_pretrained(folder).get_text_config(), Weights(Checkpoint(folder, ("",)))
    defaults, stop_tokens = generation_defaults(folder)
    if tokenizer.eos is not None:
        stop_tokens |= {tokenizer.eos}
    place = Placement.choose(stage, body_of(weights)["embed_tokens.weight"].dtype)
    model = LanguageModel(config, weights, place, stop_tokens)
    chat = Thinker(model, tokenizer, defaults, Limits.choose(stage, config, model.transformer))
    return Captioner(
        model, Recipe(partial(tokenizer.encode_in, TEMPLATE), None, _TEMPLATE_TOKENS, MAX_CAPTION), chat
    )
