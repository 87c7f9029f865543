"""A recording of a stage's thread by PyTorch's profiler."""

import math
import tempfile
import time
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from triton_omni.protocol.errors import invalid


class Profile:
    def __init__(self, on_gpu: bool) -> None:
        self._activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
        self._profiler: profile | None = None
        self._ends_at = math.inf

    def start(self, seconds: float) -> None:
        if self._profiler:
            raise invalid("a profile has been started; call stop_profile first")
        profiler = profile(activities=self._activities)
        profiler.start()
        self._profiler, self._ends_at = profiler, time.monotonic() + seconds

    def attend(self, now: float) -> None:
        if self._profiler and now > self._ends_at:
            self._ends_at = math.inf
            self._profiler.stop()

    def stop(self) -> str:
        """The trace's file."""
        if not (profiler := self._profiler):
            raise invalid("no profile has been started")
        self.attend(math.inf)
        self._profiler = None
        file = str(Path(tempfile.mkdtemp(prefix="triton-omni-profile-"), "trace.json"))
        profiler.export_chrome_trace(file)
        return file
