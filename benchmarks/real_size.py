"""Qwen3-Omni with random weights: talker and code2wav at their real size, and the thinker cut to fit."""

import json
import tempfile
from pathlib import Path

import torch
from transformers import Qwen3OmniMoeConfig, Qwen3OmniMoeForConditionalGeneration

from triton_omni.models.qwen3_omni.tiny import randomise_omni, write_vocabulary

REAL_CONFIG = Path(__file__).with_name("qwen3-omni-30b-a3b.json")


def write_real_size(folder: Path) -> None:
    config = json.loads(REAL_CONFIG.read_text())
    thinker, talker = config["thinker_config"], config["talker_config"]
    thinker["text_config"] |= {"num_hidden_layers": 2, "num_experts": 8}
    thinker["audio_config"]["encoder_layers"] = 1
    thinker["vision_config"] |= {"depth": 1, "deepstack_visual_indexes": []}
    talker["accept_hidden_layer"] = 1

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "model")
        _, ids, media = write_vocabulary(draft, thinker["text_config"]["vocab_size"])
        thinker |= media
        talker |= media
        with torch.device("meta"):
            model = Qwen3OmniMoeForConditionalGeneration(Qwen3OmniMoeConfig(**config | ids))
        model.to(torch.bfloat16).to_empty(device="cpu")
        randomise_omni(model)
        model.save_pretrained(draft, max_shard_size="2GB")
        draft.rename(folder)
