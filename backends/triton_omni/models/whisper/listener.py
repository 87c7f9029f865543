"""The stage: decodes each job's files, and transcribes the waiting windows of all jobs in batches."""

import hashlib
import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import msgspec

from triton_omni.engines.budget import MediaBudget
from triton_omni.engines.stage import Job
from triton_omni.models.whisper import ListenerParams
from triton_omni.models.whisper.decoding import Window
from triton_omni.models.whisper.lanes import LANES, TimeShare, lane_for
from triton_omni.models.whisper.model import Steps
from triton_omni.models.whisper.recognizer import Recognizer, Words
from triton_omni.models.whisper.windows import windows
from triton_omni.protocol.kinds import InputLimits
from triton_omni.protocol.messages import Data, Heard, InputEnd, Media, StageInfo, Transcript

# Files, so that a conversation's earlier turns are not heard again; and windows, for a live recording.
_REMEMBERED = 4096

_Key = tuple[bytes, int | None]  # the hash of a file or of a window, and its language


@dataclass
class _Hearing:
    """A job on its way. Its headers are read and its files decoded on other threads, which fill this in."""

    job: Job
    language: int | None
    reading: Future[MediaBudget] | None = None
    decoding: Future[None] | None = None
    files: list[_Key] = field(default_factory=list)
    new: dict[_Key, Media] = field(default_factory=dict)  # the files that have not been heard before
    parts: dict[_Key, list[_Key]] = field(default_factory=dict)  # the windows of each new file
    words: dict[_Key, Words] = field(default_factory=dict)  # of the files and windows that have been heard
    windows: dict[_Key, Window] = field(default_factory=dict)  # that are in no batch yet
    lane: int | None = None  # once it is decoded
    batched: int = 0  # windows
    suspect: bool = False  # it was in a batch that raised, so it has its own from now on


@dataclass
class _Batch:
    members: list[tuple[_Hearing, _Key, Window]]
    steps: Steps[list[Words]]


class Listener:
    def __init__(self, recognizer: Recognizer, limits: InputLimits) -> None:
        self._recognizer = recognizer
        # A job's new recordings are all in memory at once, so together they get the limit of one.
        max_seconds = min(limits.max_audio_seconds, limits.max_total_seconds)
        self._limits = msgspec.structs.replace(limits, max_total_seconds=max_seconds)
        self._heard: OrderedDict[_Key, Words] = OrderedDict()  # the least recently used first
        self._readers = ThreadPoolExecutor(4)
        self._decoders = [ThreadPoolExecutor(2) for _ in LANES]
        self._hearings: dict[str, _Hearing] = {}
        self._batches: dict[int, _Batch] = {}  # that are being transcribed, by lane
        self._share = TimeShare()
        placement = recognizer.whisper.placement
        self.info = StageInfo(
            str(placement.device), placement.dtype_name, limits={"max_batch_size": recognizer.max_batch_size}
        )

    def add(self, job: Job) -> None:
        hearing = _Hearing(job, self._recognizer.language(job.params(ListenerParams).language))
        hearing.reading = self._readers.submit(self._read_headers, hearing)
        self._hearings[job.id] = hearing
        job.queue()

    def feed(self, job: Job, message: Data | InputEnd) -> None:
        raise TypeError("no stage feeds a listener")

    def step(self) -> bool:
        for hearing in self._live():
            with hearing.job.guard():
                self._attend(hearing)
        live = self._live()
        for lane, batch in list(self._batches.items()):
            if all(hearing.job.ended for hearing, *_ in batch.members):
                del self._batches[lane]
        busy = {*self._batches, *(each.lane for each in live if each.lane is not None and each.windows)}
        if busy:
            lane = self._share.pick(list(busy))
            began = time.monotonic()
            self._advance(lane)
            self._share.charge(lane, time.monotonic() - began)
        else:
            pending: list[Future[Any]] = [f for each in live for f in (each.reading, each.decoding) if f]
            wait(pending, timeout=0.002, return_when=FIRST_COMPLETED)
        return bool(live)

    def remove(self, job: Job) -> None:
        self._hearings.pop(job.id, None)  # work on other threads stops at its next `job.check`

    def reset_caches(self) -> None:
        self._heard.clear()

    def _live(self) -> list[_Hearing]:
        return [hearing for hearing in self._hearings.values() if not hearing.job.ended]

    def _attend(self, hearing: _Hearing) -> None:
        """Move a job on when another thread has done its part."""
        if hearing.reading and hearing.reading.done():
            budget = hearing.reading.result()
            hearing.reading = None
            decoders = self._decoders[lane_for(sum(budget.audio_seconds.values()))]
            hearing.decoding = decoders.submit(self._decode, hearing, budget)
        elif hearing.decoding and hearing.decoding.done():
            hearing.decoding.result()
            hearing.decoding = None
            samples = sum(len(window.samples) for window in hearing.windows.values())
            hearing.lane = lane_for(samples / self._recognizer.whisper.sample_rate)
            self._finish_if_heard(hearing)

    def _read_headers(self, hearing: _Hearing) -> MediaBudget:
        hearing.job.check()
        media = hearing.job.start.media
        hearing.files = [(hashlib.sha256(each.file.data).digest(), hearing.language) for each in media]
        hearing.words = self._known(hearing.files)
        hearing.new = {
            k: each for k, each in zip(hearing.files, media, strict=True) if k not in hearing.words
        }
        return MediaBudget(hearing.new.values(), self._limits, hearing.job.check)

    def _decode(self, hearing: _Hearing, budget: MediaBudget) -> None:
        whisper = self._recognizer.whisper
        for key, media in hearing.new.items():
            hearing.job.check()
            hearing.parts[key] = []
            recording = budget.samples(media, whisper.sample_rate)
            for samples in windows(recording, whisper.sample_rate, whisper.window_samples, media.partial):
                part = hashlib.sha256(b"window" + samples.tobytes()).digest(), hearing.language
                hearing.parts[key].append(part)
                hearing.words |= self._known([part])
                if part not in hearing.words:
                    hearing.windows[part] = Window(samples, hearing.language)

    def _known(self, keys: Iterable[_Key]) -> dict[_Key, Words]:
        return {key: words for key in keys if (words := self._heard.get(key)) is not None}

    def _remember(self, key: _Key, words: Words) -> None:
        self._heard[key] = words
        self._heard.move_to_end(key)
        if len(self._heard) > _REMEMBERED:
            self._heard.popitem(last=False)

    def _fill_batch(self, lane: int) -> _Batch:
        """The lane's jobs take turns, those with the least heard first."""
        waiting = [hearing for hearing in self._live() if hearing.lane == lane and hearing.windows]
        suspects = [hearing for hearing in waiting if hearing.suspect]
        turns = deque(sorted(suspects[:1] or waiting, key=lambda hearing: hearing.batched))
        members: list[tuple[_Hearing, _Key, Window]] = []
        while turns and len(members) < self._recognizer.max_batch_size:
            hearing = turns.popleft()
            part = next(iter(hearing.windows))
            members.append((hearing, part, hearing.windows.pop(part)))
            hearing.batched += 1
            if hearing.windows:
                turns.append(hearing)
        return _Batch(members, self._recognizer.transcribe([window for *_, window in members]))

    def _advance(self, lane: int) -> None:
        if lane not in self._batches:
            self._batches[lane] = self._fill_batch(lane)
        batch = self._batches[lane]
        for hearing, *_ in batch.members:
            hearing.job.begin()
        try:
            next(batch.steps)
            return
        except StopIteration as result:
            for (hearing, part, _), words in zip(batch.members, result.value, strict=True):
                hearing.words[part] = words
                self._remember(part, words)
            for hearing, *_ in batch.members:
                self._finish_if_heard(hearing)
        except Exception as error:
            alone = all(hearing is batch.members[0][0] for hearing, *_ in batch.members)
            for hearing, part, window in batch.members:
                hearing.windows[part] = window
                hearing.suspect = True
                if alone:
                    hearing.job.fail(error)
        del self._batches[lane]

    def _finish_if_heard(self, hearing: _Hearing) -> None:
        job = hearing.job
        if hearing.windows or job.ended:
            return
        files = []
        last_turn = []
        for key, media in zip(hearing.files, job.start.media, strict=True):
            words = Words.joined([hearing.words[part] for part in hearing.parts.get(key, [key])])
            files.append(Heard(media.turn, media.at, words.text))
            if media.turn == -1:
                last_turn.append(words)
            if not media.partial:
                self._remember(key, words)
        transcript = Words.joined(last_turn)
        if "transcript" in job.start.wants:
            job.emit(Transcript(job.id, transcript.text, tuple(files)))
        job.finish("length" if transcript.cut else "stop")
