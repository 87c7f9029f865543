"""transformers' own Qwen2.5-Omni, greedy."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad
from transformers import AutoTokenizer, Qwen2_5OmniForConditionalGeneration

# Streamed audio differs from one whole decode by at most this, as a share of the whole's RMS and peak.
BOUND = 0.002


class Expected(NamedTuple):
    text: str
    codes: torch.Tensor  # [frames, 1]
    audio: np.ndarray
    reply: torch.Tensor  # [tokens]: the ids that are spoken


@cache
def load(folder):
    return AutoTokenizer.from_pretrained(folder), Qwen2_5OmniForConditionalGeneration.from_pretrained(folder)


@torch.inference_mode()
def expect(folder, inputs, tokens, frames, voice="Chelsie", seed=0, **options):
    """`inputs` are the processor's, with `use_audio_in_video` where a video has sound.

    transformers speaks all but its last token, so it gets one more. `seed` is the request's, and draws
    token2wav's noise. `options` go to `generate`.
    """
    tokenizer, model = load(folder)
    inputs = {f"thinker_{k}" if k.startswith("pixel_values") else k: value for k, value in inputs.items()}
    # From a mask of all ones, `generate` (5.27) passes none on, and without one the talker leaves out its
    # three-axis positions and its two opening codes. One masked token of padding keeps the mask.
    inputs["input_ids"] = pad(inputs["input_ids"], (1, 0), value=tokenizer.pad_token_id)
    inputs["attention_mask"] = pad(inputs["attention_mask"], (1, 0))
    given = []

    def before_token2wav(_, arguments):
        given.append(arguments[0])
        torch.manual_seed(seed)

    with torch.random.fork_rng(), model.token2wav.register_forward_pre_hook(before_token2wav):
        ids, audio = model.generate(
            **inputs,
            speaker=voice,
            thinker_do_sample=False,
            thinker_eos_token_id=tokenizer.eos_token_id,
            thinker_max_new_tokens=tokens + 1,
            talker_do_sample=False,
            talker_max_new_tokens=frames,
            **options,
        )
    reply = ids[0, inputs["input_ids"].shape[1] : -1]
    return Expected(tokenizer.decode(reply, skip_special_tokens=True), given[0].T, audio.numpy(), reply)


@torch.inference_mode()
def decode(folder, codes, voice="Chelsie", seed=0):
    """One whole decode of codes [frames, 1]."""
    model = load(folder)[1]
    speaker = model.speaker_map[voice]
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return model.token2wav(codes.T, speaker["cond"], speaker["ref_mel"]).numpy()


def difference(streamed, whole):
    """The larger of the error's RMS over the whole's, and its peak over the whole's."""
    assert streamed.shape == whole.shape
    error = streamed - whole
    return max(
        np.sqrt(np.mean(error**2)) / whole.std(), np.abs(error).max() / np.abs(whole - whole.mean()).max()
    )
