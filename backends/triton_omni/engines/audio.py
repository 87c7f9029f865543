"""Decodes a request's audio files, from their bytes alone."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, groupby, islice
from typing import Any, cast

import av
import numpy as np
from av.audio.codeccontext import AudioCodecContext
from av.audio.stream import AudioStream
from av.container import InputContainer
from numpy.typing import NDArray

from triton_omni.engines import containers
from triton_omni.engines.downmix import Downmix
from triton_omni.engines.joints import joined_files
from triton_omni.protocol.errors import RequestError, Status, invalid

Samples = NDArray[np.float32]  # [samples], mono, in [-1, 1]

_RATES = range(1_000, 768_001)  # the resampler's memory grows with the ratio of the rates
PADDING_SECONDS = 0.2  # codecs pad, so a header may count a little more than is decoded
_BLOCK_SAMPLES = 2**15
_LOUDEST = 2.0**31  # some programs write integers' values into files of floats
_MOST_JOINED = 1000  # files in one
_AMR_SILENCE_BYTES = 6  # in a pause, a phone saves packets this short, which FFmpeg does not decode


class _Unreadable(Exception):
    """Its text follows the name of the input."""


def too_long(name: str, max_seconds: float) -> RequestError:
    return RequestError(Status.TOO_LARGE, f"{name} is too long: the limit is {max_seconds:g} seconds")


def packet_seconds(packet: "av.Packet[Any]") -> float:
    return float((packet.duration or 0) * (packet.time_base or 0))


def least_seconds(file: bytes | memoryview, name: str, max_seconds: float) -> float:
    """How long the file says it is, less any padding. Nothing is decoded, so it may be longer."""
    seconds = 0.0
    for part in _parts(file, name):
        with _open(part, name) as (container, stream):
            stated = containers.stated_seconds(part, container)
            for duration in [stated] if stated else map(packet_seconds, container.demux(stream)):
                seconds += duration
                if seconds > max_seconds + PADDING_SECONDS:
                    raise too_long(name, max_seconds)
    return max(0.0, seconds - PADDING_SECONDS)


def decode(
    files: Mapping[str, bytes | memoryview],
    rate: int,
    max_seconds: float,
    check: Callable[[float], None] = lambda _: None,
) -> list[Samples]:
    """Each file, by its name, as mono samples at `rate`. Together they may last `max_seconds`.

    `check` is told the seconds decoded so far, and may raise to stop it.
    """
    recordings = []
    seconds = 0.0

    def within_limit(frames: Iterator[av.AudioFrame], name: str) -> Iterator[av.AudioFrame]:
        nonlocal seconds
        for frame in frames:
            seconds += frame.samples / frame.sample_rate
            if seconds > max_seconds + 1e-3:
                raise too_long(name, max_seconds)
            check(seconds)
            yield frame

    for name, file in files.items():
        pieces = []
        for part in _parts(file, name):
            with _open(part, name) as (container, stream):
                # Files that were joined change their format midway, and a resampler takes only one.
                runs = groupby(within_limit(_frames(part, container, stream), name), _format_of)
                pieces += [_mix_and_resample(frames, rate) for _, frames in runs]
        recordings.append(_within_full_scale(np.concatenate(pieces)))
    return recordings


def _parts(file: bytes | memoryview, name: str) -> list[bytes]:
    if not len(file):
        raise invalid(f"{name} is not a recording (the file is empty)")
    parts = list(islice(joined_files(bytes(file)), _MOST_JOINED + 1))
    if len(parts) > _MOST_JOINED:
        raise RequestError(Status.TOO_LARGE, f"{name} is more than {_MOST_JOINED} files joined together")
    return parts


@contextmanager
def _open(file: bytes, name: str) -> Iterator[tuple[InputContainer, AudioStream]]:
    try:
        with containers.open_file(file) as container:
            if not container.streams.audio:
                raise _Unreadable("is not a recording (the file has no sound track)")
            yield container, container.streams.audio[0]
    except _Unreadable as error:
        raise invalid(f"{name} {error}") from None
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise invalid(
            f"{name} is not a whole WAV, MP3, FLAC, Ogg, M4A or other audio file ({cause})"
        ) from None


def _frames(file: bytes, container: InputContainer, stream: AudioStream) -> Iterator[av.AudioFrame]:
    seconds = 0.0
    packets = damaged = 0
    header_bytes = 0
    codec = _big_endian_codec(stream) if containers.is_big_endian_wav(file) else None
    for packet in container.demux(stream):
        packets += 1
        header_bytes = header_bytes or packet.pos or 0
        try:
            frames = codec.decode(packet) if codec else _decode_packet(packet, stream)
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
    # FFmpeg guesses a duration for some files whose size is not the stated one.
    size = containers.stated_bytes(file, container.format.name, header_bytes)
    promised = containers.stated_seconds(file, container) if size is None else seconds * size / len(file)
    if seconds < 0.95 * promised - PADDING_SECONDS:
        raise _Unreadable(f"is not whole (the file is cut off after {seconds:.1f} seconds)")


def _big_endian_codec(stream: AudioStream) -> AudioCodecContext | None:
    """FFmpeg reads the header of a big-endian WAV file, but takes its samples to be little-endian."""
    name = stream.name or ""
    if stream.codec_context is None or not name.endswith("le"):
        return None
    codec = cast(AudioCodecContext, av.CodecContext.create(name.removesuffix("le") + "be", "r"))
    codec.sample_rate = stream.rate
    codec.layout = stream.layout
    return codec


def _decode_packet(packet: "av.Packet[Any]", stream: AudioStream) -> Iterable[av.AudioFrame]:
    if 0 < packet.size <= _AMR_SILENCE_BYTES and stream.name in ("amrnb", "amrwb"):
        silence = av.AudioFrame.from_ndarray(np.zeros((1, stream.rate // 50), np.float32), "fltp", "mono")
        silence.sample_rate = stream.rate
        return [silence]
    return packet.decode()


def _format_of(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _within_full_scale(samples: Samples) -> Samples:
    if len(samples) and max(samples.max(), -samples.min()) > 1:
        # Floats can pass full scale. A few stray samples are clipped, so that they silence nothing.
        samples /= max(1, np.quantile(np.abs(samples), 0.9999, method="lower"))
    return samples.clip(-1, 1, out=samples)


def _mix_and_resample(frames: Iterator[av.AudioFrame], rate: int) -> Samples:
    first = next(frames)
    channels = first.layout.nb_channels
    downmix = Downmix(channels)
    blocks = av.AudioResampler("flt", frame_size=_BLOCK_SAMPLES)
    resampler = av.AudioResampler("flt", "mono", rate)
    resampled = []
    for frame in chain([first], frames, [None]):
        for block in blocks.resample(frame):
            values = np.nan_to_num(block.to_ndarray().reshape(-1, channels), posinf=0, neginf=0)
            total = downmix.add(values.clip(-_LOUDEST, _LOUDEST))
            mono = av.AudioFrame.from_ndarray(total[None], "flt", "mono")
            mono.sample_rate = first.sample_rate
            resampled += resampler.resample(mono)
    resampled += resampler.resample(None)
    samples = np.concatenate([np.zeros(0, np.float32), *(each.to_ndarray()[0] for each in resampled)])
    samples *= downmix.gain
    return samples
