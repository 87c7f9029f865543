"""The thinker stage on the native decoder."""

import copy
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from triton_omni.engines.arrays import to_array
from triton_omni.engines.decoder.engine import Decoder, Progress
from triton_omni.engines.decoder.limits import Limits
from triton_omni.engines.decoder.sequence import Sampling, Sequence
from triton_omni.engines.stage import Job
from triton_omni.engines.thinker.model import LanguageModel
from triton_omni.engines.thinker.prompt import ChatTokenizer
from triton_omni.engines.thinker.reply import ReplyText
from triton_omni.protocol.errors import invalid
from triton_omni.protocol.messages import Data, InputEnd, Span, StageInfo, Text, Transcript, Turn
from triton_omni.protocol.params import ThinkerParams

_LONG_PROMPT = 8192  # characters; a longer one is tokenized on another thread, so that no reply stalls


@dataclass
class _Spans:
    """Sends each sequence that someone reads, from where it left off."""

    job: Job
    sent: dict[str, int] = field(default_factory=dict)

    def send(self, name: str, rows: Callable[[int], Tensor], final: bool) -> None:
        if name not in self.job.start.wants:
            return
        start = self.sent.get(name, 0)
        new = rows(start)
        if len(new) or final:
            self.sent[name] = start + len(new)
            self.job.emit(Span(self.job.id, name, start, start + len(new), to_array(new), final))


class _Reply(Sequence):
    def __init__(self, job: Job, ids: list[int], prompt: Tensor, sampling: Sampling, text: ReplyText) -> None:
        super().__init__(prompt, sampling, job.start.seed, penalised=ids)
        self.job, self.ids, self.text = job, ids, text
        self.spans = _Spans(job)
        self.hidden: list[Tensor] = []  # tapped rows of the reply that have not been sent


class Thinker:
    """Gives `text` and these sequences:

    - `prompt.ids`, and `prompt.embed` and `reply.embed`: each token's input embedding;
    - `prompt.hidden` and `reply.hidden`: its state at layer `tap`. The last token sampled has none;
    - `markers`: the input embeddings of the tokens in `markers`.

    The reply's rows follow its released text, and a reply with nothing to say aloud has none.
    """

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: ChatTokenizer,
        defaults: Sampling,
        limits: Limits,
        tap: int | None = None,
        markers: tuple[int, ...] = (),
    ) -> None:
        self._model, self._tokenizer, self._defaults = model, tokenizer, defaults
        self._markers = model.embed(list(markers))
        self._decoder = Decoder[_Reply](model.transformer, model, limits, tap=tap)
        self._decoder.warm_up()
        tokenizer.encode([Turn("user", "Hello")], {})  # compiles the template
        self._replies: dict[str, _Reply] = {}
        self._pool, self._pools_tokenizer = ThreadPoolExecutor(1), copy.deepcopy(tokenizer)
        self._tokenizing: dict[Job, Future[list[int]]] = {}
        place = model.transformer.place
        self.info = StageInfo(str(place.device), place.dtype_name, limits=limits.shown)

    def add(self, job: Job) -> None:
        if not job.start.fed:
            self._tokenize(job, job.start.turns)

    def feed(self, job: Job, message: Data | InputEnd) -> None:
        if isinstance(message, Transcript):
            *earlier, last = job.start.turns
            text = "\n".join(part for part in (message.text.strip(), last.text) if part)
            if not text:
                raise invalid("no speech was heard in the audio")
            self._tokenize(job, (*earlier, Turn("user", text)))

    def remove(self, job: Job) -> None:
        if future := self._tokenizing.pop(job, None):
            future.cancel()
        if reply := self._replies.pop(job.id, None):
            self._decoder.remove(reply)

    def step(self) -> bool:
        for job in [job for job, future in self._tokenizing.items() if future.done()]:
            with job.guard():
                self._queue(job, self._tokenizing.pop(job).result())
        if admitted := self._decoder.admit():
            for reply in admitted:
                with reply.job.guard():
                    self._send_prompt(reply)
            return True  # these leave before the prefill, so that a talker's can run beside it
        progress = self._decoder.step()
        for each in progress:
            with each.sequence.job.guard():
                self._advance(each)
        if not progress:
            wait(self._tokenizing.values(), timeout=0.002, return_when=FIRST_COMPLETED)
        return bool(progress or self._tokenizing)

    def _tokenize(self, job: Job, turns: tuple[Turn, ...]) -> None:
        variables = job.params(ThinkerParams).chat_template_kwargs or {}
        if sum(len(turn.text) + 16 for turn in turns) + len(str(variables)) > _LONG_PROMPT:
            self._tokenizing[job] = self._pool.submit(self._pools_tokenizer.encode, turns, variables)
        else:
            self._queue(job, self._tokenizer.encode(turns, variables))

    def _queue(self, job: Job, ids: list[int]) -> None:
        params = job.params(ThinkerParams)
        self._decoder.limits.room_after(len(ids))  # refuses a long prompt before its rows take memory
        stops = [params.stop] if isinstance(params.stop, str) else params.stop or []
        text = ReplyText(self._tokenizer.decode, stops, params.min_tokens)
        reply = _Reply(job, ids, self._model.embed(ids), self._defaults.updated(params), text)
        self._decoder.add(reply)
        self._replies[job.id] = reply
        job.prompt_tokens = reply.prompt_length
        job.queue()

    def _send_prompt(self, reply: _Reply) -> None:
        reply.job.begin()
        reply.spans.send("markers", lambda _: self._markers, final=True)
        reply.spans.send("prompt.ids", lambda _: torch.tensor(reply.ids), final=True)
        reply.spans.send("prompt.embed", lambda _: reply.prompt, final=True)

    def _advance(self, progress: Progress[_Reply]) -> None:
        reply, tapped, tokens, prefill = progress
        job, text = reply.job, reply.text
        if not text.tokens:  # until the first token, the rows computed are the prompt's
            whole = reply.spans.sent.get("prompt.hidden", 0) + len(tapped) == reply.prompt_length
            reply.spans.send("prompt.hidden", lambda _: tapped, final=whole)
        elif "reply.hidden" in job.start.wants:
            reply.hidden.append(tapped)
        if prefill:
            return

        job.completion_tokens = reply.generated
        piece = text.extend(tokens, last=reply.finish_reason is not None)
        if piece and "text" in job.start.wants:
            job.emit(Text(job.id, piece))
        reason = "stop" if text.stopped else reply.finish_reason
        released = text.released_tokens if text.speakable else 0
        final = reason is not None
        reply.spans.send("reply.embed", lambda start: self._model.embed(text.tokens[start:released]), final)
        reply.spans.send("reply.hidden", partial(_take, reply.hidden, tapped[:0], released), final)
        if reason:
            job.finish(reason)


def _take(held: list[Tensor], empty: Tensor, end: int, start: int) -> Tensor:
    rows = torch.cat([empty, *held[: end - start]])
    del held[: end - start]
    return rows
