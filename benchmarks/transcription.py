"""How long a short recording takes when it is sent just after long ones."""

import asyncio
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks.rows import Row, sooner
from benchmarks.running import running
from triton_omni_client import AsyncOmniClient, Audio

_SHORT = "Please open the window in the kitchen, if you can."
_LONG = (
    "The train left the station early in the morning. We passed green fields and small farms. "
    "A woman across from me was reading a book about birds. At noon we stopped beside a lake. "
    "Some children were swimming in the cold water. Later the sky grew dark and it began to rain. "
    "I fell asleep and dreamed about my old school. When I woke up, the mountains were very close. "
    "My brother was waiting for me with his dog. We walked home together and had soup for dinner."
)
_LONG_SECONDS = 300
_SENT_AFTER = (0.1, 2, 2, 2)  # seconds after the long one, and then after the short one before


def rows() -> Iterator[Row]:
    with running("voice") as url:
        alone, beside = asyncio.run(_measure(url))
    work = f"`voice`: a 3 s recording sent during one of {_LONG_SECONDS} s, the slowest of {len(_SENT_AFTER)}"
    yield sooner(work, "3 times its time alone, or 1 s more", max(3 * alone, alone + 1), beside, 1)


async def _measure(url: str) -> tuple[float, float]:
    seeds = count()
    async with AsyncOmniClient(url) as client:

        async def speak(text: str) -> Audio:
            response = await client.generate("Hi", reply=text, modalities=["audio"], seed=0)
            assert response.audio
            return response.audio

        async def transcribe(file: bytes) -> float:
            start = time.perf_counter()
            await client.generate(audio=file, modalities=["transcript"])
            return time.perf_counter() - start

        short, long = await speak(_SHORT), await speak(_LONG)
        alone = statistics.median([await transcribe(_recording(short, 3, next(seeds))) for _ in range(3)])
        long_request = asyncio.create_task(transcribe(_recording(long, _LONG_SECONDS, next(seeds))))
        beside = []
        for seconds in _SENT_AFTER:
            await asyncio.sleep(seconds)
            beside.append(await transcribe(_recording(short, 3, next(seeds))))
        print(
            f"alone {alone:.2f} s; beside {np.round(beside, 2)}; long {await long_request:.1f} s",
            file=sys.stderr,
        )
    return alone, max(beside)


def _recording(speech: Audio, seconds: int, seed: int) -> bytes:
    """The speech, repeated to that length. Faint noise keeps it out of the listener's cache."""
    samples = np.resize(speech.samples, seconds * speech.sample_rate)
    samples += np.random.default_rng(seed).normal(0, 1e-4, len(samples)).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "recording.wav")
        Audio(samples, speech.sample_rate, 1).save(file)
        return file.read_bytes()
