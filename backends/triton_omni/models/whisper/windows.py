"""Cuts a recording into the windows that Whisper hears one at a time."""

from collections.abc import Iterator

import numpy as np

from triton_omni.engines.audio import Samples

_SILENCE = 3e-4  # root mean square: -70 dB, below any speech that a microphone gives
_BLOCK_SECONDS = 0.2  # longer than the gaps inside a word


def windows(samples: Samples, rate: int, most: int, partial: bool = False) -> Iterator[Samples]:
    """Windows of at most `most` samples that end in pauses. Silent ones are left out.

    Of a `partial` recording, only those that no later sample can change.
    """
    block = int(_BLOCK_SECONDS * rate)
    while len(samples) > (most + most // 6 if partial else 0):
        end = len(samples)
        if end > most:
            # Neither side gets a mere scrap, in which Whisper would mistake the language.
            earliest, latest = most // 2, min(most, len(samples) - most // 6)
            end = earliest + block * int(_loudness(samples[earliest:latest], block).argmin()) + block // 2
        window, samples = samples[:end], samples[end:]
        if _loudness(window, min(block, end)).max() > _SILENCE:
            yield window


def _loudness(samples: Samples, block: int) -> Samples:
    return np.std(samples[: len(samples) // block * block].reshape(-1, block), axis=1)
