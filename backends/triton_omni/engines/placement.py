"""Where a model's weights live, and in which dtype."""

import logging
import os
from dataclasses import dataclass

import torch

from triton_omni.protocol.kinds import StageConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    # oneDNN's kernels on weights that are laid out for them once. Without it, a CPU runs a GPU's code.
    prepacked: bool = False
    fused: bool = False  # by `engines.kernels`

    @classmethod
    def choose(cls, config: StageConfig, stored: torch.dtype) -> "Placement":
        """`auto` is the checkpoint's dtype on a GPU. On a CPU it is the fastest that is no coarser."""
        device = torch.device(config.device)
        if config.dtype != "auto":
            dtype = getattr(torch, config.dtype)
        elif device.type != "cpu" or (stored == torch.bfloat16 and _cpu_multiplies_bfloat16()):
            dtype = stored
        else:
            dtype = torch.float32
        return cls(device, dtype, device.type == "cpu" and _onednn_takes(dtype), _kernels_compile(device))

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self.dtype)


def _kernels_compile(device: torch.device) -> bool:
    """They need compute capability 8, and OpenAI's Triton, which needs a C compiler and Python's headers."""
    if (
        device.type != "cuda"
        or os.getenv("TRITON_OMNI_PLAIN")
        or torch.cuda.get_device_capability(device)[0] < 8
    ):
        return False
    try:
        from triton_omni.engines.kernels import product

        product(ones := torch.ones(1, 16, device=device), ones)
    except Exception as error:
        log.warning(
            "fused kernels do not compile, so steps are slower; install gcc and python3-dev: %r", error
        )
        return False
    return True


def _cpu_multiplies_bfloat16() -> bool:
    # Emulated bfloat16 can be 90 times slower than float32.
    return torch.cpu._is_avx512_bf16_supported() and _onednn_takes(torch.bfloat16)


def _onednn_takes(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
