"""The stage: decodes each job's files, and transcribes the waiting windows of all jobs together."""

import hashlib
from collections import OrderedDict, deque
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from triton_omni.engines import audio
from triton_omni.engines.stage import Job
from triton_omni.models.whisper import ListenerParams
from triton_omni.models.whisper.recognizer import Recognizer, Window
from triton_omni.models.whisper.windows import windows
from triton_omni.protocol.messages import Data, Heard, InputEnd, StageInfo, Transcript

_REMEMBERED = 4096  # files, so that a conversation's earlier turns are not heard again

_Key = tuple[bytes, int | None]  # a file's hash, and its language
_Decoded = tuple[list[_Key], dict[_Key, str], list[tuple[_Key, Window]]]


@dataclass
class _Hearing:
    job: Job
    decoding: Future["_Decoded"] | None
    keys: list[_Key] = field(default_factory=list)  # of each file
    known: dict[_Key, str] = field(default_factory=dict)  # the words of those that were heard before
    windows: deque[Window] = field(default_factory=deque)  # that are in no batch yet
    files: list[_Key] = field(default_factory=list)  # of each window
    texts: list[str] = field(default_factory=list)


class Listener:
    def __init__(self, recognizer: Recognizer, max_batch_size: int, max_seconds: int) -> None:
        self._recognizer = recognizer
        self._max_batch_size, self._max_seconds = max_batch_size, max_seconds
        self._heard: OrderedDict[_Key, str] = OrderedDict()  # the least recently used first
        self._pool = ThreadPoolExecutor(4)
        self._hearings: dict[str, _Hearing] = {}
        self._batch: list[_Hearing] = []  # the owner of each window that is being transcribed
        self._steps: Generator[None, None, list[str]] | None = None
        placement = recognizer.placement
        self.info = StageInfo(str(placement.device), placement.dtype_name)

    def add(self, job: Job) -> None:
        language = self._recognizer.language(job.params(ListenerParams).language)
        self._hearings[job.id] = _Hearing(job, self._pool.submit(self._decode, job, language))
        job.queue()

    def feed(self, job: Job, message: Data | InputEnd) -> None:
        raise TypeError("no stage feeds a listener")

    def step(self) -> bool:
        for hearing in self._hearings.values():
            if hearing.decoding and hearing.decoding.done():
                with hearing.job.guard():
                    self._take_windows(hearing, *hearing.decoding.result())
        live = [hearing for hearing in self._hearings.values() if not hearing.job.ended]
        if all(hearing.job.ended for hearing in self._batch):
            self._batch, self._steps = [], None
        if self._steps or any(hearing.windows for hearing in live):
            self._steps = self._steps or self._recognizer.transcribe(self._fill_batch(live))
            self._advance(self._steps)
        else:
            wait(
                [each.decoding for each in live if each.decoding], timeout=0.002, return_when=FIRST_COMPLETED
            )
        return bool(live)

    def remove(self, job: Job) -> None:
        if (hearing := self._hearings.pop(job.id, None)) and hearing.decoding:
            hearing.decoding.cancel()

    def _decode(self, job: Job, language: int | None) -> _Decoded:
        rate, most = self._recognizer.sample_rate, self._recognizer.window_samples
        keys = [(hashlib.sha256(each.file.data).digest(), language) for each in job.start.media]
        known = {key: text for key in keys if (text := self._heard.get(key)) is not None}
        new = {key: each for key, each in zip(keys, job.start.media, strict=True) if key not in known}
        recordings = audio.decode(
            {each.name: each.file.data for each in new.values()}, rate, self._max_seconds
        )
        cut = [(key, windows(recording, rate, most)) for key, recording in zip(new, recordings, strict=True)]
        return keys, known, [(key, Window(samples, language)) for key, pieces in cut for samples in pieces]

    def _fill_batch(self, live: list[_Hearing]) -> list[Window]:
        """Jobs take turns, those with the least heard first, so a long recording holds up no short one."""
        batch: list[Window] = []
        turns = deque(sorted(live, key=lambda hearing: len(hearing.texts)))
        while turns and len(batch) < self._max_batch_size:
            hearing = turns.popleft()
            if hearing.windows:
                hearing.job.begin()
                batch.append(hearing.windows.popleft())
                self._batch.append(hearing)
                turns.append(hearing)
        return batch

    def _advance(self, steps: Generator[None, None, list[str]]) -> None:
        try:
            next(steps)
            return
        except StopIteration as result:
            for hearing, text in zip(self._batch, result.value, strict=True):
                hearing.texts.append(text)
            for hearing in self._batch:
                self._finish_if_heard(hearing)
        except Exception as error:
            # Windows are all alike to the model, so a failure here is no single job's.
            for hearing in self._batch:
                hearing.job.fail(error)
        self._batch, self._steps = [], None

    def _take_windows(
        self, hearing: _Hearing, keys: list[_Key], known: dict[_Key, str], new: list[tuple[_Key, Window]]
    ) -> None:
        hearing.decoding, hearing.keys, hearing.known = None, keys, known
        hearing.files = [key for key, _ in new]
        hearing.windows.extend(window for _, window in new)
        self._finish_if_heard(hearing)

    def _finish_if_heard(self, hearing: _Hearing) -> None:
        job, files = hearing.job, []
        if hearing.windows or job.ended:
            return
        texts = list(zip(hearing.files, hearing.texts, strict=True))
        for key, media in zip(hearing.keys, job.start.media, strict=True):
            words = hearing.known.get(key) or " ".join(text for file, text in texts if file == key and text)
            files.append(Heard(media.turn, media.at, words))
            self._heard[key] = words
            self._heard.move_to_end(key)
        while len(self._heard) > _REMEMBERED:
            self._heard.popitem(last=False)
        if "transcript" in job.start.wants:
            job.emit(
                Transcript(job.id, " ".join(f.text for f in files if f.turn == -1 and f.text), tuple(files))
            )
        job.finish("stop")
