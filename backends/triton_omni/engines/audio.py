"""Decodes a request's audio files, from their bytes alone."""

import io
from collections.abc import Iterator, Mapping
from itertools import chain, groupby

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from triton_omni.protocol.errors import RequestError, Status, invalid

Samples = NDArray[np.float32]  # [samples], mono, in [-1, 1]

_FORMATS = "WAV, MP3, FLAC, Ogg, M4A, AAC or WebM"
# FFmpeg also takes playlists and scripts, and opens the paths and addresses that they name.
_OPTIONS = {
    "format_whitelist": "wav,mp3,flac,ogg,mov,aac,matroska,avi,mpegts,gif",
    "protocol_whitelist": "none",
}
_RATES = range(1_000, 768_001)  # the resampler's memory grows with the ratio of the rates


class _Unreadable(Exception):
    """Its text follows the name of the input."""


def open_file(file: bytes) -> InputContainer:
    return av.open(io.BytesIO(file), "r", container_options=_OPTIONS, metadata_errors="ignore")


def decode(files: Mapping[str, bytes | memoryview], rate: int, max_seconds: float) -> list[Samples]:
    """Each file, by its name, as mono samples at `rate`. Together they may last `max_seconds`."""
    recordings = []
    seconds = 0.0

    def within_limit(frames: Iterator[av.AudioFrame], name: str) -> Iterator[av.AudioFrame]:
        nonlocal seconds
        for frame in frames:
            seconds += frame.samples / frame.sample_rate
            if seconds > max_seconds + 1e-3:
                raise RequestError(
                    Status.TOO_LARGE,
                    f"{name} is too long: the limit is {max_seconds:g} seconds",
                )
            yield frame

    for name, file in files.items():
        try:
            recordings.append(_resample(within_limit(_frames(bytes(file)), name), rate))
        except _Unreadable as error:
            raise invalid(f"{name} {error}") from None
        except (av.FFmpegError, OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise invalid(f"{name} is not a whole {_FORMATS} file ({cause})") from None
    return recordings


def _frames(file: bytes) -> Iterator[av.AudioFrame]:
    if not file:
        raise _Unreadable("is not a recording (the file is empty)")
    with open_file(file) as container:
        if not container.streams.audio:
            raise _Unreadable("is not a recording (the file has no sound track)")
        seconds, packets, damaged = 0.0, 0, 0
        for packet in container.demux(container.streams.audio[0]):
            packets += 1
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                # Players skip these too: tags at the end of an MP3 file look like a damaged packet.
                damaged += 1
                continue
            for frame in frames:
                if frame.sample_rate not in _RATES:
                    raise _Unreadable(f"is not a usable recording (its rate is {frame.sample_rate} Hz)")
                seconds += frame.samples / frame.sample_rate
                yield frame
        if not seconds:
            raise _Unreadable("is not a recording (the file holds no samples)")
        if damaged > max(packets // 10, 1):
            raise _Unreadable(f"is not whole ({damaged} of its {packets} packets are damaged)")
        # Codecs pad, so a header may count a little more than is decoded.
        if seconds < 0.95 * _promised_seconds(file, container, seconds) - 0.2:
            raise _Unreadable(f"is not whole (the file is cut off after {seconds:.1f} seconds)")


def _promised_seconds(file: bytes, container: InputContainer, decoded: float) -> float:
    """The duration in the file's header, or 0 where it has none and FFmpeg would only guess."""
    if file.startswith(b"RIFF"):
        # A recorder that streams writes 0, or a number near 2**31 or 2**32.
        size = int.from_bytes(file[4:8], "little")
        return decoded * size / len(file) if size < 0x7FFF0000 else 0
    kind, head = container.format.name, file[:4096]
    if kind in ("aac", "ogg") or (kind == "mp3" and b"Xing" not in head and b"Info" not in head):
        return 0
    stream = container.streams.audio[0]
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0


def _resample(frames: Iterator[av.AudioFrame], rate: int) -> Samples:
    parts = [np.zeros(0, np.float32)]
    # Files that were joined change their format midway, and a resampler takes only one.
    for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("flt", "mono", rate)
        for frame in chain(alike, [None]):
            parts += [np.array(mono.to_ndarray()[0], np.float32) for mono in resampler.resample(frame)]
    return np.nan_to_num(np.concatenate(parts), copy=False).clip(-1, 1)
