"""The vocoder stage: frames of codes in, chunks of audio out."""

from functools import partial

import torch
from torch import Tensor

from triton_omni.engines.arrays import to_array, to_tensor
from triton_omni.engines.placement import Placement
from triton_omni.engines.stage import Job
from triton_omni.models.qwen3_omni.checkpoint import fetch_part, open_part
from triton_omni.models.qwen3_omni.checkpoint import write_tiny as write_tiny
from triton_omni.models.qwen3_omni.vocoder import SAMPLE_RATE, Stream, Vocoder
from triton_omni.protocol.kinds import StageConfig
from triton_omni.protocol.messages import Audio, Data, InputEnd, Span, StageInfo
from triton_omni.protocol.spans import SpanBuffer

_LARGEST_CHUNK = 16  # frames

fetch = partial(fetch_part, "code2wav")


def chunk_after(frames: int) -> int:
    """1, 1, 1, 2, 2, 4, 4, 8, 8, 16, ... frames.

    A chunk is waited for while the ones before it play, so it is at most about half as long as they
    are. Sizes are powers of two, so that different replies often have the same and can share a batch.
    """
    return min(_LARGEST_CHUNK, 1 << max(0, (frames + 1).bit_length() - 2))


class _Reply(Stream):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.codes = SpanBuffer[Tensor](to_tensor)
        self.ended = False

    @property
    def due(self) -> int:
        """The frames of its next chunk, or 0 while that is not whole."""
        size = chunk_after(self.frames)
        return min(size, len(self.codes)) if self.ended or len(self.codes) >= size else 0


class Code2Wav:
    def __init__(self, vocoder: Vocoder, max_batch_size: int) -> None:
        self._vocoder, self._max_batch_size = vocoder, max_batch_size
        # A CPU is fastest while a call's signals fit in its cache.
        self._frames_in_a_call = _LARGEST_CHUNK * (1 if vocoder.place.device.type == "cpu" else 8)
        self._replies: dict[str, _Reply] = {}
        stream = Stream()
        for frames in (1, 1, 2, 4):
            vocoder(torch.zeros(1, frames, vocoder.groups, dtype=torch.long), [stream])
        place, limits = vocoder.place, {"max_batch_size": max_batch_size}
        self.info = StageInfo(str(place.device), place.dtype_name, sample_rate=SAMPLE_RATE, limits=limits)

    def add(self, job: Job) -> None:
        self._replies[job.id] = _Reply(job)

    def feed(self, job: Job, message: Data | InputEnd) -> None:
        reply = self._replies[job.id]
        if isinstance(message, Span):
            reply.codes.append(message)
            job.queue()
        else:
            reply.ended = True
            self._finish_if_done(reply)

    def remove(self, job: Job) -> None:
        self._replies.pop(job.id, None)

    def step(self) -> bool:
        """The smallest chunk that is due goes first, and takes those of its size along."""
        ready = [reply for reply in self._replies.values() if reply.due]
        if not ready:
            return False
        shape = min((reply.frames > 0, reply.due) for reply in ready)
        room = min(self._max_batch_size, self._frames_in_a_call // shape[1])
        batch = [reply for reply in ready if (reply.frames > 0, reply.due) == shape][:room]
        codes = torch.stack([torch.cat(reply.codes.take(reply.frames + reply.due)) for reply in batch])
        for reply in batch:
            reply.job.begin()
        for reply, samples in zip(batch, self._vocoder(codes, batch).cpu(), strict=True):
            reply.job.emit(Audio(reply.job.id, to_array(samples), SAMPLE_RATE))
            self._replies[reply.job.id] = self._replies.pop(reply.job.id)  # to the back of the line
            self._finish_if_done(reply)
        return True

    def _finish_if_done(self, reply: _Reply) -> None:
        if reply.ended and not reply.codes:
            reply.job.finish("stop")


def load(stage: StageConfig) -> Code2Wav:
    config, weights = open_part("code2wav", fetch(stage.model))
    place = Placement.choose(stage, weights["code_embedding.weight"].dtype)
    return Code2Wav(Vocoder(config.code2wav_config, weights, place), stage.max_batch_size or 32)
