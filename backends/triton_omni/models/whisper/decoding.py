"""Whisper's passes over a batch of windows: from samples to a language, and from there to tokens."""

import math
import string
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, WhisperFeatureExtractor

from triton_omni.engines.audio import Samples
from triton_omni.engines.placement import Placement
from triton_omni.engines.shapes import expected_shapes
from triton_omni.engines.weights import Checkpoint, Weights
from triton_omni.models.whisper.activity import Activity
from triton_omni.models.whisper.attempt import Attempt
from triton_omni.models.whisper.model import Cache, Decoder, Encoder, Steps
from triton_omni.protocol.kinds import StageConfig

# Whisper can repeat itself without end. No speech is this fast, in any script.
_TOKENS_PER_SECOND = 24
_CHECK_INTERVAL = 16  # tokens
_OTHER_LANGUAGE = 0.05  # an utterance that gives the window's language less than this may be in another


@dataclass(frozen=True)
class Window:
    samples: Samples
    language: int | None  # a token; detected if None


class Whisper:
    def __init__(self, folder: Path, stage: StageConfig) -> None:
        config = AutoConfig.from_pretrained(folder)
        generation = GenerationConfig.from_pretrained(folder)
        self._features = WhisperFeatureExtractor.from_pretrained(folder)
        self._tokenizer = AutoTokenizer.from_pretrained(folder, clean_up_tokenization_spaces=False)
        self.sample_rate: int = self._features.sampling_rate
        self.window_samples: int = self._features.n_samples

        self.placement = Placement.choose(stage, config.dtype or torch.float32)
        expected = expected_shapes("WhisperForConditionalGeneration", config)
        weights = Weights(Checkpoint(folder, ("",), expected))
        head = weights / "proj_out" if "proj_out.weight" in weights else None
        if "model.encoder.conv1.weight" in weights:
            weights /= "model"
        self._encoder = Encoder(weights / "encoder", config, self.placement)
        aligned = getattr(generation, "alignment_heads", None) or []
        self._decoder = Decoder(weights / "decoder", head, config, aligned, self.placement)
        self._audio_positions: int = config.max_source_positions
        self._text_positions: int = config.max_target_positions

        self._start: int = generation.decoder_start_token_id
        self._end: int = self._tokenizer.eos_token_id
        self._no_speech = generation.no_timestamps_token_id - 1  # its name differs between checkpoints
        self._task = [generation.no_timestamps_token_id]
        self.languages: dict[str, int] = {}  # empty for an English-only model
        if getattr(generation, "is_multilingual", False):
            self.languages = {name.strip("<|>"): token for name, token in generation.lang_to_id.items()}
            self._task.insert(0, generation.task_to_id["transcribe"])
        # Special tokens and timestamps all come after the end token.
        unwritten = [*(generation.suppress_tokens or ()), *range(self._end + 1, config.vocab_size)]
        self._suppressed = self._tensor(unwritten)
        self._suppressed_first = self._tensor([*unwritten, *(generation.begin_suppress_tokens or ())])

    def encode(self, windows: Sequence[Window]) -> Steps[Cache]:
        # A CPU gains nothing from a batch in the encoder, and would make long steps of it.
        group = 1 if self.placement.device.type == "cpu" else len(windows)
        encoded = []
        for first in range(0, len(windows), group):
            mels = self._features(
                [window.samples for window in windows[first : first + group]],
                sampling_rate=self.sample_rate,
                return_tensors="pt",
                device=str(self.placement.device),
            ).input_features  # [windows, mel bins, frames]
            encoded.append((yield from self._encoder(self.placement.put(mels))))
        return (yield from self._decoder.start(torch.cat(encoded)))

    def begin(self, windows: Sequence[Window], cache: Cache) -> Steps[list[Attempt]]:
        """An attempt with no tokens for each window. One pass hears the whole, and each utterance alone."""
        activities = []
        parts = []
        for window in windows:
            activities.append(Activity.of(window.samples, self.sample_rate))
            utterances = activities[-1].utterances()
            parts.append([slice(None), *utterances] if len(utterances) > 1 else [slice(None)])
            yield
        audible = torch.ones(len(windows), max(map(len, parts)), self._audio_positions, dtype=torch.bool)
        for row, stretches in enumerate(parts):
            for index, stretch in enumerate(stretches):
                audible[row, index] = False
                audible[row, index, stretch] = True
        logits = self._decoder.probe(self._start, cache, audible.to(self.placement.device))
        return [
            self._attempt(window, activity, logits[row, : len(parts[row])])
            for row, (window, activity) in enumerate(zip(windows, activities, strict=True))
        ]

    def write(self, attempts: Sequence[Attempt], cache: Cache, rows: list[int]) -> Steps[None]:
        """Give tokens to the attempts at `rows`, which share a temperature. None depends on the others."""
        prompts = [[self._start, *filter(None, [attempts[row].language]), *self._task] for row in rows]
        ids = self._tensor(prompts)
        batch = [attempts[row] for row in rows]
        cache = cache.restarted()
        if len(rows) < len(attempts):
            cache = cache.select(self._tensor(rows))
        suppressed = self._suppressed_first
        generator = torch.Generator().manual_seed(0)
        going = list(range(len(batch)))
        while going:
            yield
            logits, alignment = self._decoder.extend(ids, cache)
            scores = logits.index_fill_(1, suppressed, -math.inf).log_softmax(-1)  # [batch, vocabulary]
            suppressed = self._suppressed
            ids = _sample(scores, batch[0].temperature, generator)
            tokens = ids[:, 0].tolist()
            chosen = scores.gather(1, ids)[:, 0].tolist()
            frames = alignment.argmax(-1).tolist()
            going = [row for row in going if self._append(batch[row], tokens[row], chosen[row], frames[row])]
            if 0 < len(going) <= len(batch) // 2:  # not sooner, since it copies the cache
                ids = ids[going]
                cache = cache.select(self._tensor(going))
                batch = [batch[row] for row in going]
                going = list(range(len(batch)))

    def text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True).strip()

    def _attempt(self, window: Window, activity: Activity, logits: Tensor) -> Attempt:
        """logits [parts, vocabulary] follow the start token, and rank the languages."""
        no_speech = float(logits[0].softmax(-1)[self._no_speech])
        room = self._text_positions - 1 - bool(self.languages) - len(self._task)
        max_tokens = min(room, math.ceil(_TOKENS_PER_SECOND * (1 + len(window.samples) / self.sample_rate)))
        if window.language or not self.languages:
            return Attempt(activity, no_speech, window.language, 1.0, max_tokens)
        tokens = list(self.languages.values())
        probabilities = logits[:, tokens].softmax(-1)
        best = int(probabilities[0].argmax())
        whole, *utterances = probabilities[:, best].tolist()
        foreign = any(probability < _OTHER_LANGUAGE for probability in utterances)
        return Attempt(activity, no_speech, tokens[best], whole, max_tokens, foreign)

    def _append(self, attempt: Attempt, token: int, log_probability: float, frame: int) -> bool:
        """Whether the attempt goes on."""
        attempt.log_probabilities.append(log_probability)
        attempt.ended = token == self._end
        if not attempt.ended:
            if self.text([token]).strip(string.punctuation):
                attempt.frames[len(attempt.tokens)] = frame
            attempt.tokens.append(token)
        goes_on = not attempt.ended and len(attempt.tokens) < attempt.max_tokens
        if goes_on and len(attempt.tokens) % _CHECK_INTERVAL:
            return True
        attempt.text = self.text(attempt.tokens)
        return goes_on and not attempt.astray

    def _tensor(self, ids: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(ids, dtype=torch.long, device=self.placement.device)


def _sample(scores: Tensor, temperature: float, generator: torch.Generator) -> Tensor:
    """Tokens [batch, 1], by the Gumbel trick, with the same noise for every row."""
    if temperature:
        noise = torch.empty(scores.shape[1]).exponential_(generator=generator).log()
        scores = scores - temperature * noise.to(scores.device)
    return scores.argmax(-1, keepdim=True)
