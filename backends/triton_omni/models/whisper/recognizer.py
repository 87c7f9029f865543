"""Greedy transcription of a batch of windows, a step at a time.

transformers' `generate` cannot be paused between tokens, and runs the encoder twice to detect a language.
"""

import inspect
import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig, WhisperForConditionalGeneration, WhisperProcessor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from triton_omni.engines.audio import Samples
from triton_omni.engines.linear import Linear
from triton_omni.engines.placement import Placement
from triton_omni.protocol.errors import invalid
from triton_omni.protocol.kinds import StageConfig
from triton_omni.protocol.params import unknown

# Whisper's own estimate that a window holds no speech. Over it, its words are invented.
_NO_SPEECH = 0.6
# Whisper can repeat itself without end. No speech is this fast, in any script.
_TOKENS_PER_SECOND = 24
# transformers renames this argument within the versions that are supported, and drops the old name in 5.40.
_ARGUMENTS = inspect.signature(WhisperForConditionalGeneration.forward).parameters
_CACHE = "cache" if "cache" in _ARGUMENTS else "past_key_values"


@dataclass(frozen=True)
class Window:
    samples: Samples
    language: int | None  # a token; detected if None


class Recognizer:
    def __init__(self, folder: Path, config: StageConfig) -> None:
        self.placement = Placement.choose(config, AutoConfig.from_pretrained(folder).dtype or torch.float32)
        model = WhisperForConditionalGeneration.from_pretrained(folder, dtype=self.placement.dtype)
        self._model = model.to(self.placement.device).eval()
        if self.placement.prepacked:
            _prepack(model, self.placement)
        processor = WhisperProcessor.from_pretrained(folder, clean_up_tokenization_spaces=False)
        self._features, self._tokenizer = processor.feature_extractor, processor.tokenizer
        self.sample_rate: int = self._features.sampling_rate
        self.window_samples: int = self._features.n_samples

        generation = model.generation_config
        self._start, self._end = generation.decoder_start_token_id, self._tokenizer.eos_token_id
        self._no_speech = generation.no_timestamps_token_id - 1  # its name differs between checkpoints
        self._task = [generation.no_timestamps_token_id]
        self._languages: dict[str, int] = {}  # empty for an English-only model
        if getattr(generation, "is_multilingual", False):
            self._languages = {name.strip("<|>"): token for name, token in generation.lang_to_id.items()}
            self._task.insert(0, generation.task_to_id["transcribe"])
        # Special tokens and timestamps all come after the end token.
        unwritten = [*(generation.suppress_tokens or ()), *range(self._end + 1, model.config.vocab_size)]
        self._suppressed = self._tensor(unwritten)
        self._suppressed_first = self._tensor([*unwritten, *(generation.begin_suppress_tokens or ())])

    def language(self, name: str | None) -> int | None:
        if name is None:
            return None
        code = TO_LANGUAGE_CODE.get(name.lower(), name.lower().partition("-")[0])
        if code not in (self._languages or ["en"]):
            raise invalid(unknown("language", name, self._languages or ["en"]))
        return self._languages.get(code)

    def warm_up(self) -> None:
        for _ in self.transcribe([Window(np.zeros(self.sample_rate, np.float32), None)]):
            pass

    @torch.inference_mode()
    def transcribe(self, windows: Sequence[Window]) -> Generator[None, None, list[str]]:
        """Yields after each short piece of work, and returns each window's text."""
        # A CPU gains nothing from a batch in the encoder, and would make one long step of it.
        group = 1 if self.placement.device.type == "cpu" else len(windows)
        encoded = []
        for first in range(0, len(windows), group):
            encoded.append(self._encode(windows[first : first + group]))
            yield
        states = torch.cat(encoded)  # [windows, positions, hidden]
        cache = None

        def forward(ids: Tensor) -> Tensor:
            nonlocal cache
            output = self._model(
                encoder_outputs=(states,), decoder_input_ids=ids, use_cache=True, **{_CACHE: cache}
            )
            cache = output[_CACHE]
            return output.logits[:, -1].float()

        logits = forward(self._tensor([[self._start]] * len(windows)))  # [windows, vocabulary]
        no_speech = logits.softmax(-1)[:, self._no_speech].tolist()
        ids = self._tensor([self._prompt(window, row) for window, row in zip(windows, logits, strict=True)])
        room = self._model.config.max_target_positions - 1 - ids.shape[1]
        limits = {
            row: min(room, math.ceil(_TOKENS_PER_SECOND * (1 + len(window.samples) / self.sample_rate)))
            for row, window in enumerate(windows)
            if no_speech[row] < _NO_SPEECH
        }
        tokens: list[list[int]] = [[] for _ in windows]
        suppressed = self._suppressed_first
        while limits:
            yield
            ids = forward(ids).index_fill(1, suppressed, -math.inf).argmax(-1, keepdim=True)
            suppressed = self._suppressed
            chosen = ids[:, 0].tolist()
            for row in list(limits):
                tokens[row].append(chosen[row])
                if chosen[row] == self._end or len(tokens[row]) >= limits[row]:
                    del limits[row]
        return [self._tokenizer.decode(row, skip_special_tokens=True).strip() for row in tokens]

    def _encode(self, windows: Sequence[Window]) -> Tensor:
        features = self._features(
            [window.samples for window in windows],
            sampling_rate=self.sample_rate,
            return_tensors="pt",
            device=str(self.placement.device),
        ).input_features  # [windows, mel bins, frames]
        return self._model.get_encoder()(self.placement.put(features)).last_hidden_state

    def _prompt(self, window: Window, logits: Tensor) -> list[int]:
        """What follows the start token, whose logits rank the languages."""
        if not self._languages:
            return self._task
        tokens = list(self._languages.values())
        return [window.language or tokens[int(logits[tokens].argmax())], *self._task]

    def _tensor(self, ids: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(ids, dtype=torch.long, device=self.placement.device)


class _Prepacked(nn.Module):
    def __init__(self, layer: nn.Linear, placement: Placement) -> None:
        super().__init__()
        self._linear = Linear(layer.weight, layer.bias, placement)

    def forward(self, x: Tensor) -> Tensor:
        return self._linear(x)


def _prepack(model: nn.Module, placement: Placement) -> None:
    """On a CPU, most of Whisper's time is in its linear layers."""
    for name, layer in list(model.requires_grad_(False).named_modules()):
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, _Prepacked(layer, placement))
