"""Between torch's tensors and the protocol's arrays."""

import torch
from torch import Tensor

from triton_omni.protocol.messages import Array


def to_array(tensor: Tensor) -> Array:
    # Not `contiguous`, which leaves one expanded element with a stride of 0.
    flat = tensor.new_empty(tensor.shape, device="cpu").copy_(tensor).flatten()
    data = flat.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
    return Array(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)


def file_array(file: bytes) -> Array:
    return Array("uint8", (len(file),), file)


def to_tensor(array: Array) -> Tensor:
    dtype = getattr(torch, array.dtype)
    if not len(array.data):
        return torch.empty(array.shape, dtype=dtype)
    # A copy, so that a few rows do not keep a whole payload alive.
    return torch.frombuffer(bytearray(array.data), dtype=dtype).view(array.shape)
