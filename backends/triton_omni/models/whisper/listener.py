"""The stage: decodes each job's files, and transcribes the waiting windows of all jobs together."""

import hashlib
from collections import OrderedDict, deque
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from triton_omni.engines import audio
from triton_omni.engines.stage import Job
from triton_omni.models.whisper import ListenerParams
from triton_omni.models.whisper.recognizer import Recognizer, Window
from triton_omni.models.whisper.windows import windows
from triton_omni.protocol.messages import Data, Heard, InputEnd, StageInfo, Transcript

# Files, so that a conversation's earlier turns are not heard again; and windows, for a live recording.
_REMEMBERED = 4096

_Key = tuple[bytes, int | None]  # the hash of a file or of a window, and its language


@dataclass
class _Decoded:
    files: list[tuple[_Key, list[_Key]]] = field(default_factory=list)  # each with its parts
    texts: dict[_Key, str] = field(default_factory=dict)  # of the parts that have been heard
    windows: dict[_Key, Window] = field(default_factory=dict)  # that are in no batch yet


@dataclass
class _Hearing:
    job: Job
    decoding: Future[_Decoded] | None
    decoded: _Decoded = field(default_factory=_Decoded)
    suspect: bool = False  # it was in a batch that raised, so it has its own from now on


class Listener:
    def __init__(self, recognizer: Recognizer, max_batch_size: int, max_seconds: int) -> None:
        self._recognizer = recognizer
        self._max_batch_size, self._max_seconds = max_batch_size, max_seconds
        self._heard: OrderedDict[_Key, str] = OrderedDict()  # the least recently used first
        self._pool = ThreadPoolExecutor(4)
        self._hearings: dict[str, _Hearing] = {}
        self._batch: list[tuple[_Hearing, _Key, Window]] = []  # that is being transcribed
        self._steps: Generator[None, None, list[str]] | None = None
        placement = recognizer.placement
        self.info = StageInfo(
            str(placement.device), placement.dtype_name, limits={"max_batch_size": max_batch_size}
        )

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
                    hearing.decoded, hearing.decoding = hearing.decoding.result(), None
                    self._finish_if_heard(hearing)
        live = [hearing for hearing in self._hearings.values() if not hearing.job.ended]
        if all(hearing.job.ended for hearing, *_ in self._batch):
            self._batch, self._steps = [], None
        if self._steps or any(hearing.decoded.windows for hearing in live):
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

    def reset_caches(self) -> None:
        self._heard.clear()

    def _decode(self, job: Job, language: int | None) -> _Decoded:
        rate, most = self._recognizer.sample_rate, self._recognizer.window_samples
        keys = [(hashlib.sha256(each.file.data).digest(), language) for each in job.start.media]
        decoded = _Decoded(texts=self._known(keys))
        new = {key: each for key, each in zip(keys, job.start.media, strict=True) if key not in decoded.texts}
        recordings = audio.decode(
            {each.name: each.file.data for each in new.values()}, rate, self._max_seconds
        )
        parts: dict[_Key, list[_Key]] = {key: [] for key in new}
        for (key, media), recording in zip(new.items(), recordings, strict=True):
            for samples in windows(recording, rate, most, media.partial):
                parts[key].append(part := (hashlib.sha256(b"window" + samples.tobytes()).digest(), language))
                decoded.windows[part] = Window(samples, language)
        decoded.texts |= self._known(decoded.windows)
        decoded.windows = {part: each for part, each in decoded.windows.items() if part not in decoded.texts}
        decoded.files = [(key, parts.get(key, [key])) for key in keys]
        return decoded

    def _known(self, keys: Iterable[_Key]) -> dict[_Key, str]:
        return {key: text for key in keys if (text := self._heard.get(key)) is not None}

    def _remember(self, key: _Key, text: str) -> None:
        self._heard[key] = text
        self._heard.move_to_end(key)
        if len(self._heard) > _REMEMBERED:
            self._heard.popitem(last=False)

    def _fill_batch(self, live: list[_Hearing]) -> list[Window]:
        """Jobs take turns, those with the least heard first, so a long recording holds up no short one."""
        batch: list[Window] = []
        suspects = [hearing for hearing in live if hearing.suspect and hearing.decoded.windows]
        turns = deque(sorted(suspects[:1] or live, key=lambda hearing: len(hearing.decoded.texts)))
        while turns and len(batch) < self._max_batch_size:
            hearing = turns.popleft()
            if part := next(iter(hearing.decoded.windows), None):
                hearing.job.begin()
                batch.append(hearing.decoded.windows.pop(part))
                self._batch.append((hearing, part, batch[-1]))
                turns.append(hearing)
        return batch

    def _advance(self, steps: Generator[None, None, list[str]]) -> None:
        try:
            next(steps)
            return
        except StopIteration as result:
            for (hearing, part, _), text in zip(self._batch, result.value, strict=True):
                hearing.decoded.texts[part] = text
                self._remember(part, text)
            for hearing, *_ in self._batch:
                self._finish_if_heard(hearing)
        except Exception as error:
            alone = all(hearing is self._batch[0][0] for hearing, *_ in self._batch)
            for hearing, part, window in self._batch:
                hearing.decoded.windows[part], hearing.suspect = window, True
                if alone:
                    hearing.job.fail(error)
        self._batch, self._steps = [], None

    def _finish_if_heard(self, hearing: _Hearing) -> None:
        job, decoded, files = hearing.job, hearing.decoded, []
        if decoded.windows or job.ended:
            return
        for (key, parts), media in zip(decoded.files, job.start.media, strict=True):
            words = " ".join(filter(None, (decoded.texts[part] for part in parts)))
            files.append(Heard(media.turn, media.at, words))
            if not media.partial:
                self._remember(key, words)
        if "transcript" in job.start.wants:
            job.emit(
                Transcript(job.id, " ".join(f.text for f in files if f.turn == -1 and f.text), tuple(files))
            )
        job.finish("stop")
