"""The Llama and Qwen decoder stack. What a layer has (biases, norms, experts) is read off its weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from triton_omni.engines.decoder.attention import Attend
from triton_omni.engines.decoder.experts import MixtureOfExperts
from triton_omni.engines.decoder.rope import Rope, Rotation
from triton_omni.engines.linear import GatedMLP, Linear
from triton_omni.engines.placement import Placement
from triton_omni.engines.weights import Weights
from triton_omni.protocol.errors import SetupError


class Layer:
    def __init__(self, config: Any, index: int, weights: Weights, place: Placement) -> None:
        self._index = index
        self._heads, self._kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._eps = config.rms_norm_eps
        attention = weights / "self_attn"
        self._attention_norm = place.put(weights["input_layernorm.weight"])
        self._qkv = Linear.load(place, *(attention / f"{part}_proj" for part in "qkv"))
        self._qk_norm = None
        if "q_norm.weight" in attention:
            norms = [attention["q_norm.weight"]] * self._heads + [attention["k_norm.weight"]] * self._kv_heads
            self._qk_norm = place.put(torch.stack(norms))
        self._out = Linear.load(place, attention / "o_proj")
        self._mlp_norm = place.put(weights["post_attention_layernorm.weight"])
        self._mlp: Callable[[Tensor], Tensor] = (
            MixtureOfExperts(config, weights / "mlp", place)
            if "mlp.gate.weight" in weights
            else GatedMLP.load(place, weights / "mlp")
        )

    def __call__(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        tokens, hidden = x.shape
        heads, kv_heads = self._heads, self._kv_heads
        qkv = self._qkv(rms_norm(x, (hidden,), self._attention_norm, self._eps))
        qk, values = qkv.view(tokens, heads + 2 * kv_heads, -1).split_with_sizes(
            [heads + kv_heads, kv_heads], 1
        )
        if self._qk_norm is not None:
            qk = rms_norm(qk, qk.shape[-1:], None, self._eps).mul_(self._qk_norm)
        queries, keys = rotation.apply(qk).split_with_sizes([heads, kv_heads], 1)
        x = self._out(attend(self._index, queries, torch.cat([keys, values], dim=1))).add_(x)
        return self._mlp(rms_norm(x, (hidden,), self._mlp_norm, self._eps)).add_(x)


class Transformer:
    def __init__(self, config: Any, weights: Weights, place: Placement) -> None:
        if config.hidden_act != "silu":
            raise SetupError(f"the native engine has no {config.hidden_act!r} activation")
        self.place = place
        self.hidden: int = config.hidden_size
        head_dim = getattr(config, "head_dim", None) or self.hidden // config.num_attention_heads
        self.kv_shape = (2 * config.num_key_value_heads, head_dim)  # of one token in one layer
        self.rope = Rope(config, head_dim, place)
        self.layers = [
            Layer(config, index, weights / "layers" / index, place)
            for index in range(config.num_hidden_layers)
        ]
        self._norm = place.put(weights["norm.weight"])
        self._eps = config.rms_norm_eps

    def __call__(
        self,
        rows: Tensor,
        rotation: Rotation,
        attend: Attend,
        tap: int | None = None,
        additions: Sequence[tuple[Tensor, Tensor]] = (),  # rows [n], and [layers, n, hidden] to add to them
    ) -> tuple[Tensor, Tensor]:
        """rows [tokens, hidden] -> the final states, and transformers' `hidden_states[tap]`."""
        tapped = None
        for index, layer in enumerate(self.layers):
            if index == tap:
                tapped = rows
            rows = layer(rows, rotation, attend)
            for at, added in additions:
                if index < len(added):
                    rows[at] += added[index].to(rows.device)
        rows = rms_norm(rows, (self.hidden,), self._norm, self._eps)
        return rows, rows if tapped is None else tapped
