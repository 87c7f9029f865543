"""Where a model's weights live, and in which dtype."""

from dataclasses import dataclass

import torch

from triton_omni.protocol.kinds import StageConfig


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    # oneDNN's kernels on weights that are laid out for them once. Without it, a CPU runs a GPU's code.
    prepacked: bool = False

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
        return cls(device, dtype, device.type == "cpu" and _onednn_takes(dtype))

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, self.dtype)


def _cpu_multiplies_bfloat16() -> bool:
    # Emulated bfloat16 can be 90 times slower than float32.
    return torch.cpu._is_avx512_bf16_supported() and _onednn_takes(torch.bfloat16)


def _onednn_takes(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
