"""MP4 files that browsers play."""

import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray


def mp4(frames: NDArray[np.uint8], fps: float, sound: NDArray[np.float32] | None, sample_rate: int) -> bytes:
    """frames [count, height, width, 3]; sound [samples, channels]."""
    # Moving the index to the front, so that playing can start early, needs a file with a name.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "video.mp4")
        with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
            rate = Fraction(fps).limit_denominator(1001)
            video = container.add_stream("libx264", rate, {"crf": "16", "preset": "veryfast"})
            video.height, video.width = frames.shape[1:3]
            video.pix_fmt = "yuv444p" if video.height % 2 or video.width % 2 else "yuv420p"
            if sound is not None:
                layout = "mono" if sound.shape[1] == 1 else "stereo"
                audio = container.add_stream("aac", 48_000, layout=layout)
                chunk = av.AudioFrame.from_ndarray(sound.reshape(1, -1), "flt", layout)
                chunk.sample_rate = sample_rate
                container.mux([*audio.encode(chunk), *audio.encode()])
            for frame in frames:
                container.mux(video.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
            container.mux(video.encode())
        return path.read_bytes()
