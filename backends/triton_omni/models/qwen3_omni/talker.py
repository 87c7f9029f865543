"""The talker stage: the thinker's spans in, frames of codes out."""

from functools import partial

import msgspec
import torch
from torch import Tensor

from triton_omni.engines.arrays import to_array, to_tensor
from triton_omni.engines.decoder.engine import Decoder
from triton_omni.engines.decoder.limits import Limits
from triton_omni.engines.decoder.sequence import Sampling, Sequence
from triton_omni.engines.placement import Placement
from triton_omni.engines.stage import Job
from triton_omni.models.qwen3_omni import KINDS, TalkerParams
from triton_omni.models.qwen3_omni.checkpoint import fetch_part, open_part
from triton_omni.models.qwen3_omni.checkpoint import write_tiny as write_tiny
from triton_omni.models.qwen3_omni.talker_model import TalkerModel, ThinkersPrompt
from triton_omni.protocol.errors import invalid
from triton_omni.protocol.kinds import StageConfig
from triton_omni.protocol.messages import Data, InputEnd, Span, StageInfo
from triton_omni.protocol.params import unknown
from triton_omni.protocol.spans import SpanBuffer

_DEFAULTS = Sampling(max_tokens=4096, temperature=0.9, top_k=50, repetition_penalty=1.05)
_DEFAULT_VOICE = "ethan"

fetch = partial(fetch_part, "talker")


def most_frames(tokens: int) -> int:
    """Where a talker that never stops is cut off. Speech takes about four frames for a token."""
    return 64 + 16 * tokens


class _Order:
    """A job, and what has arrived for it."""

    def __init__(self, job: Job, params: TalkerParams, voice: str) -> None:
        self.job, self.params, self.voice = job, params, voice
        self.spans = {name: SpanBuffer[Tensor](to_tensor) for name in KINDS["talker"].takes}
        self.reply = self.spans["reply.embed"]
        self.speech: _Speech | None = None

    def whole(self, name: str) -> Tensor:
        return torch.cat(self.spans[name].take(self.spans[name].end) or [torch.zeros(0)])


class _Speech(Sequence):
    def __init__(self, order: _Order, model: TalkerModel) -> None:
        bos, self.eos, self.pad = model.project(order.whole("markers"))
        read = ThinkersPrompt(
            *(order.whole(f"prompt.{name}") for name in ("ids", "positions", "embed", "media"))
        )
        prompt, positions = model.prompt(read, bos, self.pad, order.voice)
        sampling = _DEFAULTS.updated(order.params)
        if sampling.ignore_eos:  # the stop code has no sound, so it must not be sampled at all
            sampling = msgspec.structs.replace(sampling, min_tokens=sampling.max_tokens)
        super().__init__(prompt, sampling, order.job.start.seed, positions)
        self.job, self.reply = order.job, order.reply
        self.bounded = not (order.params.ignore_eos and order.params.max_tokens)


class Talker:
    def __init__(self, model: TalkerModel, limits: Limits) -> None:
        self._model = model
        self._decoder = Decoder[_Speech](model.transformer, model, limits, fed=True)
        self._decoder.warm_up()
        self._orders: dict[str, _Order] = {}
        voices = sorted(model.voices, key=lambda voice: (voice != _DEFAULT_VOICE, voice))
        place = model.transformer.place
        self.info = StageInfo(str(place.device), place.dtype_name, tuple(voices), limits=limits.shown)

    def add(self, job: Job) -> None:
        params = job.params(TalkerParams)
        voice = (params.voice or self.info.voices[0]).lower()
        if voice not in self.info.voices:
            raise invalid(unknown("voice", params.voice, self.info.voices))
        self._orders[job.id] = _Order(job, params, voice)

    def feed(self, job: Job, message: Data | InputEnd) -> None:
        order = self._orders[job.id]
        if not isinstance(message, Span):
            return
        order.spans[message.sequence].append(message)
        if order.reply.complete and not order.reply.end:
            job.finish("stop")  # there is nothing to say
        elif order.speech is None and all(s.complete for s in order.spans.values() if s is not order.reply):
            order.speech = _Speech(order, self._model)
            self._decoder.add(order.speech)
            job.queue()

    def remove(self, job: Job) -> None:
        if (order := self._orders.pop(job.id, None)) and order.speech:
            self._decoder.remove(order.speech)

    def step(self) -> bool:
        for speech in self._decoder.admit():
            speech.job.begin()
        self._feed_rows()
        progress = self._decoder.step()
        for speech, _, _, codes, _ in progress:
            if codes:
                frame = speech.generated - 1
                speech.job.emit(
                    Span(speech.job.id, "codes", frame, frame + 1, to_array(torch.tensor([codes])))
                )
            if speech.finish_reason:
                speech.job.finish(speech.finish_reason)
        return bool(progress)

    def _feed_rows(self) -> None:
        """Frame n reads the reply's row n; after the reply, the end marker once, and then padding.

        A talker that has caught up with the thinker waits, because padding there changes the speech.
        """
        reading = []
        for speech in self._decoder.running:
            reply = speech.reply
            if reply.complete and speech.bounded:
                bound = max(most_frames(reply.end), speech.job.params(TalkerParams).min_tokens)
                speech.max_tokens, speech.bounded = min(speech.max_tokens, bound), False
            if speech.fed_row is not None:
                continue
            if speech.generated < reply.end:
                reading.append(speech)
            elif reply.complete:
                speech.fed_row = speech.eos if speech.generated == reply.end else speech.pad
        if reading:
            rows = torch.cat([speech.reply.take(speech.generated + 1)[0] for speech in reading])
            for speech, row in zip(reading, self._model.project(rows), strict=True):
                speech.fed_row = row


def load(stage: StageConfig) -> Talker:
    config, weights = open_part("talker", fetch(stage.model))
    model = TalkerModel(config, weights, Placement.choose(stage, weights["codec_head.weight"].dtype))
    return Talker(model, Limits.choose(stage, config.talker_config.text_config, model.transformer))
