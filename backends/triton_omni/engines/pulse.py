"""Telling a step that hangs from one that is only long."""

import threading
import time
from contextlib import suppress

import psutil

from triton_omni.protocol import wire


class Pulse:
    """Made on the thread that it watches, which works inside `with pulse:`. Another thread calls `hang`."""

    def __init__(self, max_step_seconds: float) -> None:
        self._most = max_step_seconds
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self._since: float | None = None
        self._looked_at = self._own = self._helpers = self._still = 0.0

    def __enter__(self) -> None:
        self._since = time.monotonic()

    def __exit__(self, *exception: object) -> None:
        self._since = None

    def hang(self) -> str | None:
        """A thread that waits for a GPU spins, so one that uses no CPU waits for what will not come."""
        since, now, own = self._since, time.monotonic(), time.clock_gettime(self._clock)
        # Not the whole gap, in which this process may have been suspended.
        self._still = 0.0 if since is None or own > self._own else self._still + min(now - self._looked_at, 1)
        self._looked_at, self._own = now, own
        if self._still > 1 and abs((helpers := _cpu_of_children()) - self._helpers) > 0.2:
            self._still, self._helpers = 0.0, helpers  # it waits for shards, or for vLLM's workers
        if self._still > wire.SILENCE_SECONDS - 1:
            return "it hangs in a step"
        if since is not None and now - since > self._most:
            return f"one step has taken more than max_step_seconds ({self._most:g})"
        return None


def _cpu_of_children() -> float:
    seconds = 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:2])
    return seconds
