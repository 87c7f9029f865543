"""A random Qwen-Image whose transformer has 100 M parameters, and the plain Diffusers loop on it."""

import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import QwenImagePipeline

from benchmarks.plain import DTYPES, seconds_of, warm_seconds
from benchmarks.workloads import DRAWING, GUIDANCE, PROMPTS
from triton_omni.models.qwen_image.tiny import tiny_pipeline

_TRANSFORMER = {
    "in_channels": 64,
    "out_channels": 16,
    "num_layers": 11,
    "attention_head_dim": 64,
    "num_attention_heads": 8,
    "axes_dims_rope": (8, 28, 28),
}


def write_drawer(folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "model")
        tiny_pipeline(draft, **_TRANSFORMER).to(torch.bfloat16).save_pretrained(draft)
        draft.rename(folder)


def plain_drawing(folder: Path, device: str) -> tuple[str, float]:
    """Its fastest dtype, and its median seconds for a picture, which it does not encode as a file."""
    pipelines = {dtype: QwenImagePipeline.from_pretrained(folder, dtype=dtype).to(device) for dtype in DTYPES}

    def draw(dtype: torch.dtype, prompt: str, **changes: Any) -> None:
        pipelines[dtype].set_progress_bar_config(disable=True)
        generator = torch.Generator("cpu").manual_seed(0)
        pipelines[dtype](prompt, true_cfg_scale=GUIDANCE, generator=generator, **DRAWING | changes)

    best = min(DTYPES, key=lambda dtype: warm_seconds(lambda: draw(dtype, PROMPTS[0], num_inference_steps=2)))
    for prompt in PROMPTS:
        draw(best, prompt, num_inference_steps=2)
    seconds = [seconds_of(partial(draw, best, prompt)) for prompt in PROMPTS]
    return str(best).removeprefix("torch."), statistics.median(seconds)
