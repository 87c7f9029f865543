"""code2wav's mathematics, a chunk at a time.

Every layer is causal, so all that a chunk needs of the past is each convolution's last inputs and
the attention window. Signals are [batch, time, channels].
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triton_omni.engines.decoder.attention import ShortCache, additive
from triton_omni.engines.decoder.transformer import Transformer
from triton_omni.engines.linear import Linear
from triton_omni.engines.placement import Placement
from triton_omni.engines.weights import Weights

SAMPLE_RATE = 24000


class Stream:
    """What one reply's chunks leave for the next."""

    def __init__(self) -> None:
        self.frames = 0
        self.tails: dict[object, Tensor] = {}  # for each layer, its last inputs [time, ...]


class _Past:
    """The streams of one batch. Either all are at their first chunk, or none is."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self.streams = streams
        self.fresh = streams[0].frames == 0

    def recall(self, layer: object) -> Tensor:
        return torch.stack([stream.tails[layer] for stream in self.streams])

    def keep(self, layer: object, tails: Tensor) -> None:
        for stream, tail in zip(self.streams, tails, strict=True):
            stream.tails[layer] = tail.clone()

    def extend(self, layer: object, x: Tensor, reach: int, silence: int) -> Tensor:
        """`x` after the layer's last `reach` inputs, or at the start, after `silence` zeros."""
        x = functional.pad(x, (0, 0, silence, 0)) if self.fresh else torch.cat([self.recall(layer), x], dim=1)
        self.keep(layer, x[:, -reach:])
        return x


_Layer = Callable[[Tensor, _Past], Tensor]


def _windows(x: Tensor, size: int, dilation: int = 1) -> Tensor:
    """[batch, time, size, channels], as a view."""
    return x.unfold(1, (size - 1) * dilation + 1, 1)[..., ::dilation].transpose(2, 3)


class _Convolution:
    def __init__(self, weights: Weights, place: Placement, dilation: int = 1) -> None:
        kernel = weights["conv.weight"]  # [out, in, size]
        self._size, self._dilation = kernel.shape[2], dilation
        self._linear = Linear(kernel.transpose(1, 2).flatten(1), weights["conv.bias"], place)

    def __call__(self, x: Tensor, past: _Past) -> Tensor:
        if reach := (self._size - 1) * self._dilation:
            x = (
                _windows(past.extend(self, x, reach, reach), self._size, self._dilation)
                .contiguous()
                .flatten(2)
            )
        return self._linear(x)


class _Upsampling:
    """A transposed convolution, as one product that gives `stride` outputs for each input.

    With a kernel of two strides, the outputs lie between two inputs, so the first input gives none.
    """

    def __init__(self, weights: Weights, place: Placement, stride: int) -> None:
        kernel = weights["conv.weight"].unflatten(2, (-1, stride))  # [in, out, taps, stride]
        self._taps, self._channels = kernel.shape[2], kernel.shape[1]
        matrix = kernel.flip(2).permute(3, 1, 2, 0).flatten(2).flatten(0, 1)
        self._linear = Linear(matrix, weights["conv.bias"].repeat(stride), place)

    def __call__(self, x: Tensor, past: _Past) -> Tensor:
        if self._taps > 1:
            x = _windows(past.extend(self, x, self._taps - 1, 0), self._taps).contiguous().flatten(2)
        return self._linear(x).view(len(x), -1, self._channels)


class _Snake:
    def __init__(self, weights: Weights, place: Placement) -> None:
        self._frequency = place.put(weights["alpha"].float().exp())
        self._gain = place.put(1 / (weights["beta"].float().exp() + 1e-9))

    def __call__(self, x: Tensor, past: _Past) -> Tensor:
        return torch.addcmul(x, (x * self._frequency).sin_().square_(), self._gain)


class _ResidualUnit:
    def __init__(self, weights: Weights, place: Placement, dilation: int) -> None:
        self._layers: list[_Layer] = [
            _Snake(weights / "act1", place),
            _Convolution(weights / "conv1", place, dilation),
            _Snake(weights / "act2", place),
            _Convolution(weights / "conv2", place),
        ]

    def __call__(self, x: Tensor, past: _Past) -> Tensor:
        return _through(self._layers, x, past).add_(x)


class _ConvNeXt:
    def __init__(self, weights: Weights, place: Placement) -> None:
        self._kernel = place.put(weights["dwconv.conv.weight"][:, 0].T).contiguous()  # [size, channels]
        self._bias, self._gamma = place.put(weights["dwconv.conv.bias"]), place.put(weights["gamma"])
        self._norm = place.put(weights["norm.weight"]), place.put(weights["norm.bias"])
        self._up, self._down = (
            Linear.load(place, weights / "pwconv1"),
            Linear.load(place, weights / "pwconv2"),
        )

    def __call__(self, x: Tensor, past: _Past) -> Tensor:
        size = len(self._kernel)
        mixed = (_windows(past.extend(self, x, size - 1, size - 1), size) * self._kernel).sum(2) + self._bias
        mixed = functional.layer_norm(mixed, x.shape[-1:], *self._norm, eps=1e-6)
        return torch.addcmul(x, self._down(functional.gelu(self._up(mixed))), self._gamma)


def _through(layers: Sequence[_Layer], x: Tensor, past: _Past) -> Tensor:
    for layer in layers:
        x = layer(x, past)
    return x


def _fold_layer_scales(weights: Weights, layers: int) -> Weights:
    """Scaling a product's output is scaling its matrix, which leaves an ordinary decoder stack."""
    folded = {}
    for layer in range(layers):
        for block, output in (("self_attn", "o_proj"), ("mlp", "down_proj")):
            scale = weights[f"layers.{layer}.{block}_layer_scale.scale"].float()
            name = f"layers.{layer}.{block}.{output}"
            folded[f"{name}.weight"] = scale[:, None] * weights[f"{name}.weight"]
            if f"{name}.bias" in weights:
                folded[f"{name}.bias"] = scale * weights[f"{name}.bias"]
    return weights.replacing(folded)


class Vocoder:
    def __init__(self, config: Any, weights: Weights, place: Placement) -> None:
        self.place = place
        self.groups: int = config.num_quantizers
        self.codebook_size: int = config.codebook_size
        self._window: int = config.sliding_window
        self._embeddings = place.put(weights["code_embedding.weight"])
        self._offsets = torch.arange(self.groups, device=place.device) * self.codebook_size
        stack = _fold_layer_scales(weights / "pre_transformer", config.num_hidden_layers)
        self._transformer = Transformer(config, stack, place)

        self._layers: list[_Layer] = []
        for index, stride in enumerate(config.upsampling_ratios):
            block = weights / "upsample" / index
            self._layers += [_Upsampling(block / 0, place, stride), _ConvNeXt(block / 1, place)]
        decoder, last = weights / "decoder", len(config.upsample_rates)
        self._layers.append(_Convolution(decoder / 0, place))
        for index, stride in enumerate(config.upsample_rates, start=1):
            block = decoder / index / "block"
            self._layers += [_Snake(block / 0, place), _Upsampling(block / 1, place, stride)]
            self._layers += [_ResidualUnit(block / (2 + n), place, 3**n) for n in range(3)]
        self._layers += [_Snake(decoder / (last + 1), place), _Convolution(decoder / (last + 2), place)]

    def __call__(self, codes: Tensor, streams: Sequence[Stream]) -> Tensor:
        """The next codes [batch, frames, groups] of each stream -> its next samples [batch, samples]."""
        past = _Past(streams)
        rows = self._embeddings[codes.to(self.place.device) + self._offsets].mean(2)
        samples = _through(self._layers, self._attend(rows, past), past)
        for stream in streams:
            stream.frames += codes.shape[1]
        return samples[..., 0].float().clamp_(-1, 1)

    def _attend(self, rows: Tensor, past: _Past) -> Tensor:
        batch, frames, _ = rows.shape
        model, reach, device = self._transformer, self._window - 1, rows.device
        if past.fresh:
            kept = rows.new_zeros(batch, len(model.layers), reach, *model.kv_shape)
        else:
            kept = past.recall(model)
        done = torch.tensor([stream.frames for stream in past.streams], device=device)[:, None]
        new = done + torch.arange(frames, device=device)
        keys = (done + torch.arange(-reach, frames, device=device))[:, None]
        visible = (keys >= 0) & (keys <= new[..., None]) & (keys >= new[..., None] - reach)
        cache = ShortCache(batch, list(kept.unbind(1)))
        cache.mask = additive(visible[:, None], rows.dtype)
        rows = model(rows.flatten(0, 1), model.rope(new.flatten()), cache)[0]
        past.keep(model, torch.stack([kv[:, frames:] for kv in cache.kv], dim=1))
        return rows.unflatten(0, (batch, frames))
