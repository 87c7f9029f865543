"""Bringing back a model whose process has died or hangs, and draining the server.

It is done from outside, because `pb_utils.load_model` would block the model that calls it.
"""

import ctypes
import os
import socket
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Self

import psutil

from triton_omni.protocol.wire import SILENCE_SECONDS
from triton_omni.triton.server import Server
from triton_omni.triton.sweeper import SHM

_POLL_SECONDS = 0.25
_LONGEST_BACKOFF = 60.0  # and a model that lived this long comes back at once
_PIDFD_GETFD = 438


class Supervisor:
    def __init__(self, server: Server, orchestrator: str) -> None:
        self._server, self._watch, self._tell = server, server.watch, server.log.tell
        self._orchestrator = orchestrator
        self._stopping = threading.Event()
        self._down: set[str] = set()

    def __enter__(self) -> Self:
        for model in self._server.models:
            threading.Thread(target=self._keep_up, args=(model,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()

    def wait_for_shutdown(self) -> None:
        """Until an operator's `shutdown`."""
        while self._watch.closes_at is None:
            self._server.check_running()
            time.sleep(0.1)

    def drain(self, grace_seconds: float) -> None:
        closes_at = time.monotonic() + grace_seconds
        self._watch.drain(closes_at)
        heard_at = time.monotonic() + _POLL_SECONDS
        while time.monotonic() < closes_at + 2:  # for `omni` to tell its clients
            self._server.check_running()
            beats = [self._watch.last_beat(model) for model in self._server.models if model not in self._down]
            if all(beat and beat.at > heard_at and not beat.active for beat in beats):
                return
            time.sleep(0.05)

    def _keep_up(self, model: str) -> None:
        backoff = 0.0
        while True:
            since = time.monotonic()
            if not (cause := self._wait_for_fault(model)):
                return
            self._down.add(model)
            if time.monotonic() - since > _LONGEST_BACKOFF:
                backoff = 0.0
            while cause and not self._stopping.is_set():
                self._watch.kill(model)  # unloading a hung one would wait for ever
                self._tell(
                    f"{model} is down: {cause}. Loading it again" + bool(backoff) * f" in {backoff:g} s"
                )
                self._server.change(model, "unload")
                if model == self._orchestrator:
                    _close_connections(self._server)
                if self._stopping.wait(backoff):
                    return
                backoff = min(max(1.0, 2 * backoff), _LONGEST_BACKOFF)
                self._watch.count_restart(model)
                cause = self._load(model)
            if self._stopping.is_set():
                return
            self._down.discard(model)
            self._tell(f"{model} is back")

    def _load(self, model: str) -> str | None:
        """It may take any time, so only a process that is frozen is given up on."""
        before, frozen, loading = self._watch.last_beat(model), 0.0, Future[str | None]()
        threading.Thread(
            target=lambda: loading.set_result(self._server.change(model, "load")), daemon=True
        ).start()
        while not wait([loading], _POLL_SECONDS).done:
            beat = self._watch.last_beat(model)
            stopped = beat and beat != before and _status(beat.pid) == psutil.STATUS_STOPPED
            if (frozen := frozen + _POLL_SECONDS if stopped else 0) >= 1:
                self._watch.kill(model)
        return loading.result()

    def _wait_for_fault(self, model: str) -> str | None:
        if not (beat := self._watch.last_beat(model)):
            return "its process died"
        try:
            stub = psutil.Process(beat.pid)
            regions = [arg.lstrip("/") for arg in stub.cmdline() if self._server.shm_prefix in arg]
        except psutil.Error:
            return "its process died"
        cause, silent, frozen = None, 0.0, 0.0  # counted in polls, in case the whole container is suspended
        while not cause:
            if self._stopping.wait(_POLL_SECONDS):
                return None
            before, beat = beat, self._watch.last_beat(model)
            silent = silent + _POLL_SECONDS if beat == before else 0
            status = _status(stub.pid)
            frozen = frozen + _POLL_SECONDS if status == psutil.STATUS_STOPPED else 0
            if status in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE):
                cause = "its process died"
            elif frozen >= 1:  # before Triton gives up on a call, and falls out of step with it
                cause = "its process was frozen"
            elif silent > SILENCE_SECONDS:
                cause = "it hangs, or cannot go on"
        for region in regions:  # Triton leaves it behind
            (SHM / region).unlink(missing_ok=True)
        return cause


def _status(pid: int) -> str:
    with suppress(psutil.Error):
        return psutil.Process(pid).status()
    return psutil.STATUS_DEAD


def _close_connections(server: Server) -> None:
    """Triton never ends the requests of a model that died, so their clients would wait for ever.

    A container's seccomp profile may forbid this. The SDK does not depend on it.
    """
    ports = server.address.http_port, server.address.grpc_port
    with suppress(OSError, psutil.Error):
        own = {each.laddr for each in psutil.Process().net_connections("tcp")}  # another model may be loading
        triton = os.pidfd_open(server.pid)
        try:
            for each in psutil.Process(server.pid).net_connections("tcp"):
                if each.raddr and each.raddr not in own and each.laddr.port in ports:
                    copy = ctypes.CDLL(None).syscall(_PIDFD_GETFD, triton, each.fd, 0)
                    with suppress(OSError, ValueError), socket.socket(fileno=copy) as connection:
                        connection.shutdown(socket.SHUT_RDWR)
        finally:
            os.close(triton)
