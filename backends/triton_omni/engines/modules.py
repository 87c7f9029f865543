"""One of transformers' own modules, with a checkpoint's weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from transformers.initialization import no_init_weights

from triton_omni.engines.weights import Weights


def load_module(
    make: Callable[[Any], Module],
    settings: Any,
    weights: Weights,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
) -> Module:
    with no_init_weights():
        module = make(settings)
    module.load_state_dict({name: weights[name].to(dtype) for name in module.state_dict()}, assign=True)
    return module.to(device).eval().requires_grad_(False)
