"""Z-Image's text encoder as a thinker."""

from functools import partial

from transformers import AutoConfig

from triton_omni.engines.placement import Placement
from triton_omni.engines.thinker.captions import Captioner, Recipe
from triton_omni.engines.thinker.model import Encoder, body_of
from triton_omni.engines.thinker.prompt import ChatTokenizer
from triton_omni.engines.weights import Checkpoint, Weights
from triton_omni.models.z_image.checkpoint import MAX_CAPTION, fetch_part
from triton_omni.models.z_image.checkpoint import write_tiny as write_tiny
from triton_omni.protocol.kinds import StageConfig
from triton_omni.protocol.messages import Turn

fetch = partial(fetch_part, ["text_encoder"])


def load(stage: StageConfig) -> Captioner:
    pipeline = fetch(stage.model)
    folder, tokenizer = pipeline / "text_encoder", ChatTokenizer(pipeline / "tokenizer")
    config, weights = AutoConfig.from_pretrained(folder), Weights(Checkpoint(folder, ("",)))
    place = Placement.choose(stage, body_of(weights)["embed_tokens.weight"].dtype)

    def tokenize(prompt: str) -> list[int]:
        return tokenizer.encode([Turn("user", prompt)], {"enable_thinking": True})

    last_but_one = config.num_hidden_layers - 1
    return Captioner(Encoder(config, weights, place), Recipe(tokenize, last_but_one, 0, MAX_CAPTION))
