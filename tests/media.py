"""Recordings and videos whose content is known exactly."""

import io
import wave
from fractions import Fraction

import av
import numpy as np
from PIL import Image

RATE = 16_000


def noise(seconds, seed=0):
    """PCM16. It ends in silence, so that it does not matter what a processor pads it with."""
    count = int(seconds * RATE)
    swell = np.abs(np.sin(np.arange(count) / 900 + seed)) * (np.arange(count) < count - 800)
    return (np.random.default_rng(seed).normal(0, 3000, count) * swell).astype(np.int16)


def wav(samples):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return file.getvalue()


def pictures(count, width=64, height=48, seed=0):
    coarse = np.random.default_rng(seed).integers(256, size=(count, 3, 4, 3), dtype=np.uint8)
    return [Image.fromarray(each).resize((width, height), Image.Resampling.BICUBIC) for each in coarse]


def film(frames, times=None, sound=None, format="matroska", codec="ffv1", rotation=0, sound_at=0, **options):
    """Two frames a second unless `times` says otherwise. By default it is lossless."""
    times = [number / 2 for number in range(len(frames))] if times is None else times
    with av.open(file := io.BytesIO(), "w", format, options=options) as container:
        stream = container.add_stream(codec, 2)
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = "bgr0" if codec == "ffv1" else "yuv420p"
        stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        if sound is not None:
            track = container.add_stream("pcm_s16le", RATE, layout="mono")
        if sound is not None and len(sound):
            chunk = av.AudioFrame.from_ndarray(sound[None], "s16", "mono")
            chunk.sample_rate, chunk.pts = RATE, sound_at * RATE
            container.mux([*track.encode(chunk), *track.encode()])
        for picture, time in zip(frames, times, strict=True):
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = round(1000 * time), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()
