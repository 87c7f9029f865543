"""Matrix products, with the fastest library kernel for their placement."""

import torch
from torch import Tensor
from torch.nn import functional

from triton_omni.engines.placement import Placement
from triton_omni.engines.weights import Weights


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None, place: Placement) -> None:
        self.outputs = weight.shape[0]
        self._prepacked = place.prepacked
        self._bias = None if bias is None else place.put(bias)
        self._weight = place.put(weight).contiguous()  # [outputs, inputs]
        if place.prepacked:
            # A small batch then runs at the memory's speed: two to four times that of `linear`.
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, 8)

    @classmethod
    def load(cls, place: Placement, *parts: Weights) -> "Linear":
        """Several layers that read the same input become one."""
        bias = torch.cat([part["bias"] for part in parts]) if "bias" in parts[0] else None
        return cls(torch.cat([part["weight"] for part in parts]), bias, place)

    def __call__(self, x: Tensor) -> Tensor:
        if self._prepacked:
            return torch.ops.mkldnn._linear_pointwise.default(x, self._weight, self._bias, "none", [], "")
        return functional.linear(x, self._weight, self._bias)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)


class GatedMLP:
    def __init__(self, gate_up: Linear, down: Linear) -> None:
        self._gate_up = gate_up
        self._down = down

    @classmethod
    def load(cls, place: Placement, weights: Weights) -> "GatedMLP":
        gate_up = Linear.load(place, weights / "gate_proj", weights / "up_proj")
        return cls(gate_up, Linear.load(place, weights / "down_proj"))

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(swiglu(self._gate_up(x)))
