import av
import numpy as np

from triton_omni_client import Audio


def test_a_saved_file_reads_back_in_ffmpeg_clipped_and_not_wrapped(tmp_path):
    audio = Audio(np.array([0, 0.25, -0.5, 1, 1.5, -1.5], np.float32), sample_rate=8000, channels=2)
    audio.save(tmp_path / "a.wav")
    with av.open(str(tmp_path / "a.wav")) as container:
        [frame] = container.decode(audio=0)
    assert (frame.sample_rate, frame.layout.nb_channels) == (8000, 2)
    assert audio.duration == frame.samples / 8000
    np.testing.assert_allclose(frame.to_ndarray()[0] / 32768, [0, 0.25, -0.5, 1, 1, -1], atol=1e-4)
