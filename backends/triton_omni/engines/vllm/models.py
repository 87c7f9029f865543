"""Subclasses of vLLM's models, which its registry takes in place of its own."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm import ModelRegistry

HEADLESS = "HeadlessQwen3ForCausalLM"
# A checkpoint's architecture, and vLLM's name for it from 0.35.
_OMNI = {
    "Qwen2_5OmniModel": "Qwen2_5OmniThinkerForConditionalGeneration",
    "Qwen2_5OmniForConditionalGeneration": "Qwen2_5OmniThinkerForConditionalGeneration",
    "Qwen3OmniMoeForConditionalGeneration": "Qwen3OmniMoeThinkerForConditionalGeneration",
}


class ReadsOurFiles:
    """An omni thinker that takes the items of `requests.py`.

    vLLM works out positions and a video's turns with its sound anew, and not always as transformers does.
    Here each file is one item, whose rows are already in order, and the prompt brings its positions.
    """

    def embed_multimodal(self, **fields: Any) -> Any:
        encode = super().embed_multimodal  # type: ignore[misc]
        if "order" not in fields:  # vLLM's own items, with which it measures memory
            return encode(**fields)
        files = []
        for patches, grid, mels, order in zip(
            *map(fields.get, ("patches", "grid", "mels", "order")), strict=True
        ):
            parts = []
            if patches.numel():
                parts += encode(pixel_values=patches, image_grid_thw=grid[None])
            if frames := mels.shape[1]:
                parts += encode(
                    input_audio_features=mels,
                    audio_feature_lengths=torch.tensor([frames]),
                    feature_attention_mask=torch.ones(1, frames),
                )
            # Qwen3-Omni's pictures are wider, by what is added after the first layers. Sound adds nothing.
            parts = [functional.pad(part, (0, parts[0].shape[1] - part.shape[1])) for part in parts]
            files.append(torch.cat(parts)[order])
        return tuple(files)

    def get_mrope_input_positions(
        self, input_tokens: list[int], mm_features: list[Any]
    ) -> tuple[Tensor, int]:
        """And how far later positions are from their rows. A preempted request's tokens include its reply."""
        if not mm_features:
            return torch.arange(len(input_tokens)).repeat(3, 1), 0
        if "positions" not in mm_features[0].data:
            return super().get_mrope_input_positions(input_tokens, mm_features)  # type: ignore[misc]
        positions = mm_features[0].data["positions"].data
        shift = int(positions[0, -1]) + 1 - positions.shape[1]
        reply = torch.arange(positions.shape[1], len(input_tokens)) + shift
        return torch.cat([positions, reply.expand(3, -1)], dim=1), shift


class Headless:
    """A checkpoint of the decoder stack alone."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Any:
        named = ((f"model.{name}", tensor) for name, tensor in weights)
        return super().load_weights(named)  # type: ignore[misc]


def register(architecture: str) -> None:
    """In each process. Given only its name, vLLM would import even its own class in a further process."""
    stock = "Qwen3ForCausalLM" if architecture == HEADLESS else _OMNI.get(architecture)
    if not (names := [name for name in (stock, architecture) if name in ModelRegistry.models]):
        return
    model = ModelRegistry.models[names[0]].load_model_cls()
    mixin = Headless if architecture == HEADLESS else ReadsOurFiles if architecture in _OMNI else None
    if mixin and not issubclass(model, mixin):
        model = type(model.__name__, (mixin, model), {})
    for name in [HEADLESS] if mixin is Headless else {architecture, *names}:
        ModelRegistry.register_model(name, model)
