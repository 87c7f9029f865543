"""From what a pipeline returns to what was asked for."""

from typing import Any

import numpy as np
import torch

from triton_omni.engines.diffusion.model import Film, Made, Sound
from triton_omni.models.diffusers.capabilities import Capabilities
from triton_omni.protocol.errors import invalid


def output_type(can: Capabilities, wants: frozenset[str]) -> dict[str, str]:
    if "output_type" not in can.keywords:
        return {}
    return {"output_type": "latent" if "latents" in wants else "pil" if "image" in can.gives else "np"}


def made_of(output: Any, can: Capabilities, wants: frozenset[str], fps: float) -> list[Made]:
    if "latents" in wants:
        return [output[0]]
    sound = None
    if can.sample_rate and (found := output.get("audios", output.get("audio"))) is not None:
        samples = torch.as_tensor(found[0]).float().cpu()
        sound = Sound(
            torch.atleast_2d(samples).T.contiguous().nan_to_num().clamp(-1, 1).numpy(), can.sample_rate
        )
    made: list[Made] = []
    if "audio" in wants:
        if sound is None:
            raise RuntimeError(f"the {can.name} made no audio")
        made.append(sound)
    if "video" in wants:
        made.append(Film((np.asarray(output[0][0]) * 255).round().astype(np.uint8), fps, sound))
    if "image" in wants:
        made.append(output[0][0])
    return made


def check_size(made: Made, width: int | None, height: int | None, frames: int | None) -> None:
    """Some pipelines round a size that they cannot make, or choose one of their own."""
    if isinstance(made, Sound | torch.Tensor):
        return
    if isinstance(made, Film) and frames not in (None, len(made.frames)):
        raise invalid(f"this model cannot make {frames} frames; its nearest is {len(made.frames)}")
    size = made.frames.shape[2:0:-1] if isinstance(made, Film) else made.size
    if size != (width or size[0], height or size[1]):
        raise invalid(
            f"this model cannot make that size; its nearest is {size[0]} × {size[1]} (width × height)"
        )
