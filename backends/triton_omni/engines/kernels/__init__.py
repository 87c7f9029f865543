"""Fused kernels: the same functions for a GPU and for a CPU, compiled on the machine that runs them.

Each stands in for a few lines of torch beside its caller, which are its reference and run wherever
`Placement.kernels` is `None`.
"""

import logging
import os
from functools import cache
from types import ModuleType

import torch

log = logging.getLogger(__name__)


def kernels_for(device: torch.device) -> ModuleType | None:
    if os.getenv("TRITON_OMNI_PLAIN") or device.type not in ("cpu", "cuda"):
        return None
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
        return None
    return _compiled(device)


@cache
def _compiled(device: torch.device) -> ModuleType | None:
    try:
        if device.type == "cpu":
            from triton_omni.engines.kernels import cpu

            return cpu
        from triton_omni.engines.kernels import gpu

        gpu.product(ones := torch.ones(1, 16, device=device), ones)
        return gpu
    except Exception as error:
        needs = "g++" if device.type == "cpu" else "gcc and python3-dev"
        log.warning("fused kernels do not compile, so steps are slower; install %s: %r", needs, error)
        return None
