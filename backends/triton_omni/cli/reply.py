"""Show a streamed reply in the terminal: its text on stdout, all else on stderr."""

import os
import re
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from triton_omni.protocol.errors import SetupError
from triton_omni_client import Audio, AudioEvent, DoneEvent, Event, TextEvent, TranscriptEvent

_MODALITY_OF_SUFFIX = {".wav": "audio"}
# Every escape sequence starts with one of these, so none survives, however it is split between events.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class ShownReply:
    """Times are in seconds since `show_reply` was called."""

    text: str
    audio: Audio | None
    done: DoneEvent | None  # None if the stream was closed early
    first_text: float | None
    first_audio: float | None
    total: float


def modalities_for(out: Path | None) -> list[str]:
    """What to ask for to fill `out`. Refuses a file that could not be saved, before any work is spent."""
    if out is None:
        return ["text"]
    modality = _MODALITY_OF_SUFFIX.get(out.suffix.lower())
    if modality is None:
        known = ", ".join(f"{suffix} for {name}" for suffix, name in _MODALITY_OF_SUFFIX.items())
        raise SetupError(f"--out {out}: the suffix says what to make; use {known}")
    if out.is_dir():
        raise SetupError(f"--out {out}: that is a folder; name a file")
    if out.exists():
        if not os.access(out, os.W_OK):
            raise SetupError(f"--out {out}: the file is read-only")
    else:
        try:
            tempfile.TemporaryFile(dir=out.parent).close()
        except OSError as error:
            raise SetupError(f"--out {out}: cannot write in {out.parent} ({error.strerror})") from None
    return ["text", modality]


def show_reply(events: Iterable[Event], out: Path | None) -> ShownReply:
    """Print the text as it comes, and save the speech to `out`."""
    start = time.perf_counter()
    pieces: list[str] = []
    chunks: list[Audio] = []
    done = first_text = first_audio = None
    line_is_open = False
    try:
        for event in events:
            now = time.perf_counter() - start
            match event:
                case TextEvent(text=text) if text:
                    first_text = first_text or now
                    pieces.append(text)
                    line_is_open = not text.endswith("\n")
                    print(printable(text), end="", flush=True)
                case AudioEvent(audio=chunk):
                    first_audio = first_audio or now
                    chunks.append(chunk)
                case TranscriptEvent(text=text):
                    note(f"Heard: {text}")
                case DoneEvent():
                    done = event
    finally:
        if line_is_open:  # also before an error's message
            print(flush=True)
    total = time.perf_counter() - start

    audio = _join(chunks)
    if done and (cut := [name for name, stage in done.stages.items() if stage.finish_reason == "length"]):
        note(f"Cut short at the length limit of: {', '.join(cut)}.")
    if out and audio:
        audio.save(out)
        note(f"Saved {audio.duration:.1f} s of audio to {out}.")
    elif out:
        note(f"Nothing was spoken, so {out} was not written.")
    return ShownReply("".join(pieces), audio, done, first_text, first_audio, total)


def print_timings(shown: ShownReply) -> None:
    """When the reply reached the client, and when each stage worked on it."""
    moments = {"first text": shown.first_text, "first audio": shown.first_audio, "total": shown.total}
    parts = [f"{name} {seconds * 1000:,.0f} ms" for name, seconds in moments.items() if seconds is not None]
    if shown.audio:
        parts.append(f"{shown.audio.duration:.1f} s of audio")
    note("\n" + ", ".join(parts))
    if shown.done is None:
        return
    width = max(map(len, ["stage", *shown.done.stages]))
    note(f"\n{'stage':<{width}}{'start':>14}{'first output':>14}{'end':>14}")
    for name, stage in shown.done.stages.items():
        times = (stage.start_ms, stage.first_output_ms, stage.end_ms)
        note(f"{name:<{width}}" + "".join(("-" if ms is None else f"{ms:,.0f} ms").rjust(14) for ms in times))


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Text from a model or a server, without what would steer the terminal or fail to encode for it."""
    encoding = sys.stdout.encoding or "utf-8"
    return _CONTROL_CHARACTERS.sub("", text).encode(encoding, "replace").decode(encoding)


def _join(chunks: list[Audio]) -> Audio | None:
    if not chunks:
        return None
    samples = np.concatenate([chunk.samples for chunk in chunks])
    return Audio(samples, chunks[0].sample_rate, chunks[0].channels)
