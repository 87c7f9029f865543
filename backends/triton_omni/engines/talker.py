"""A talker stage: the thinker's spans in, frames of codes out."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import msgspec
import torch
from torch import Tensor

from triton_omni.engines.arrays import joined, to_array, to_tensor
from triton_omni.engines.decoder.engine import Decoder
from triton_omni.engines.decoder.limits import Limits
from triton_omni.engines.decoder.sequence import Sampling, Sequence
from triton_omni.engines.decoder.step import Head
from triton_omni.engines.decoder.transformer import Transformer
from triton_omni.engines.playback import Playback
from triton_omni.engines.stage import Job
from triton_omni.protocol.errors import invalid
from triton_omni.protocol.kinds import Scheduling
from triton_omni.protocol.messages import Data, InputEnd, Span, StageInfo
from triton_omni.protocol.params import TalkerParams, unknown
from triton_omni.protocol.spans import SpanBuffer

# Where a talker that never stops is cut off. Speech takes about a quarter of this for a token.
_SPARE_MS, _MS_FOR_A_TOKEN = 5120, 1280
_SEATS = 4  # so that replies that are ahead of their listeners can sit out for new ones


@dataclass(frozen=True)
class Opening:
    """What a family makes of the thinker's prompt."""

    prompt: Tensor  # [tokens, hidden]; the last row still lacks the reply's first
    eos: Tensor  # [hidden]: read once after the reply
    pad: Tensor  # [hidden]: read from then on
    positions: Tensor | None = None  # [3, tokens]
    penalised: tuple[int, ...] = ()  # codes that count as repeated from the start
    preamble: Mapping[str, Tensor] = field(default_factory=dict)  # whole sequences, sent before the codes


class _Order:
    """A job, and what has arrived for it."""

    def __init__(
        self, job: Job, params: TalkerParams, voice: str, takes: Iterable[str], playback: Playback
    ) -> None:
        self.job, self.params, self.voice, self.playback = job, params, voice, playback
        self.spans = {name: SpanBuffer[Tensor](to_tensor) for name in takes}
        self.prompt = {name: rows for name, rows in self.spans.items() if not name.startswith("reply.")}
        self.reply = {name: rows for name, rows in self.spans.items() if name.startswith("reply.")}
        self.speech: _Speech | None = None

    @property
    def tokens(self) -> int:
        """Of the reply, whose rows have all come."""
        return min(rows.end for rows in self.reply.values())

    @property
    def complete(self) -> bool:
        return all(rows.complete for rows in self.reply.values())


class _Speech(Sequence):
    def __init__(self, order: _Order, opening: Opening, defaults: Sampling) -> None:
        sampling = defaults.updated(order.params)
        if sampling.ignore_eos:  # the stop code has no sound, so it must not be sampled at all
            sampling = msgspec.structs.replace(sampling, min_tokens=sampling.max_tokens)
        super().__init__(opening.prompt, sampling, order.job.start.seed, opening.positions, opening.penalised)
        # Not the order itself: a cycle would keep the prompt on the GPU until the next collection.
        self.job, self.opening = order.job, opening
        self.playback, self.deadline = order.playback, order.playback.deadline


class Talker(ABC):
    """A family gives these values and the two abstract methods."""

    takes: frozenset[str]  # `reply.*` are read a row for each frame, and the others whole
    defaults: Sampling
    default_voice: str
    frame_ms: int

    def __init__(
        self,
        transformer: Transformer,
        head: Head,
        voices: Iterable[str],
        limits: Limits,
        scheduling: Scheduling,
    ) -> None:
        self._scheduling, seats = scheduling, _SEATS if scheduling == "deadline" else 1
        self._decoder = Decoder[_Speech](transformer, head, limits, fed=True, seats=seats)
        self._decoder.warm_up()
        self._orders: dict[str, _Order] = {}
        voices = tuple(sorted(voices, key=lambda voice: (voice != self.default_voice, voice)))
        place = transformer.place
        self.info = StageInfo(str(place.device), place.dtype_name, voices, limits=limits.shown)

    @abstractmethod
    def open(self, spans: Mapping[str, Tensor], voice: str) -> Opening:
        """From every sequence but the reply's, by name."""

    @abstractmethod
    def read(self, spans: Mapping[str, Tensor]) -> Tensor:
        """Rows of the reply's sequences, by name -> what they add to a step's input [rows, hidden]."""

    def add(self, job: Job) -> None:
        params = job.params(TalkerParams)
        voice = (params.voice or self.info.voices[0]).lower()
        if voice not in self.info.voices:
            raise invalid(unknown("voice", params.voice, self.info.voices))
        self._orders[job.id] = _Order(job, params, voice, self.takes, Playback(self._scheduling))

    def feed(self, job: Job, message: Data | InputEnd) -> None:
        order = self._orders[job.id]
        if not isinstance(message, Span):
            return
        order.spans[message.sequence].append(message)
        if order.complete and any(rows.end != order.tokens for rows in order.reply.values()):
            raise ValueError(f"{' and '.join(sorted(order.reply))} end at different rows")
        if order.complete and not order.tokens:
            job.finish("stop")  # there is nothing to say
            return
        if order.speech is None and all(rows.complete for rows in order.prompt.values()):
            whole = {name: joined(rows.take(rows.end)) for name, rows in order.prompt.items()}
            order.speech = _Speech(order, self.open(whole, order.voice), self.defaults)
            self._decoder.add(order.speech)
            job.queue()
        if order.speech and order.complete and not (order.params.ignore_eos and order.params.max_tokens):
            bound = (_SPARE_MS + _MS_FOR_A_TOKEN * order.tokens) // self.frame_ms
            order.speech.max_tokens = min(order.speech.max_tokens, max(bound, order.params.min_tokens))

    def remove(self, job: Job) -> None:
        if (order := self._orders.pop(job.id, None)) and order.speech:
            self._decoder.remove(order.speech)

    def kv_usage(self) -> float:
        return self._decoder.kv_usage()

    def step(self) -> bool:
        for speech in self._decoder.admit():
            speech.job.begin()
        self._feed_rows()
        progress = self._decoder.step()
        for each in progress:
            speech = each.sequence
            if speech.error:
                speech.job.fail(speech.error)
            if each.tokens:
                self._emit(speech, each.tokens)
            if speech.finish_reason:
                speech.job.finish(speech.finish_reason)
        return bool(progress)

    def _emit(self, speech: _Speech, codes: list[int]) -> None:
        job, frame = speech.job, speech.generated - 1
        if frame == 0:
            for name, rows in speech.opening.preamble.items():
                job.emit(Span(job.id, name, 0, len(rows), to_array(rows), final=True))
        job.emit(Span(job.id, "codes", frame, frame + 1, to_array(torch.tensor([codes]))))
        speech.playback.sent(self.frame_ms / 1000)
        speech.deadline = speech.playback.deadline

    def _feed_rows(self) -> None:
        """Frame n reads the reply's row n; after the reply, the end marker once, and then padding.

        A talker that has caught up with the thinker waits, because padding there changes the speech.
        """
        reading, taken = [], []
        for speech in self._decoder.running:
            if speech.fed_row is not None:
                continue
            order, frame = self._orders[speech.job.id], speech.generated
            if frame < order.tokens:
                reading.append(speech)
                taken.append({name: rows.take(frame + 1)[0] for name, rows in order.reply.items()})
            elif order.complete:
                speech.fed_row = speech.opening.eos if frame == order.tokens else speech.opening.pad
        if reading:
            spans = {name: torch.cat([rows[name] for rows in taken]) for name in taken[0]}
            for speech, row in zip(reading, self.read(spans), strict=True):
                speech.fed_row = row
