"""The front's settings, and `serve`'s handle on its process."""

import subprocess
import sys
import threading
from contextlib import suppress
from typing import Literal

import msgspec

from triton_omni.access import Access
from triton_omni.protocol.errors import SetupError

# "open": Triton and `omni` are up, so listen if that is not done yet. "lost": `omni` is gone; end every call.
Command = Literal["open", "lost"]
FLUSH_SECONDS = 3  # at the end, for clients that are still reading


class Settings(msgspec.Struct, frozen=True):
    """They go through a pipe, since the key must not stand in a command line."""

    host: str
    http_port: int
    grpc_port: int
    http_socket: str  # Triton's
    grpc_socket: str
    watch_folder: str
    orchestrator: str | None  # its model's name, if this server has one
    access: Access
    max_calls: int
    max_unread_bytes: int
    # For the gRPC port, as PEM. With `ca`, a client needs a certificate that it has signed.
    cert: bytes | None = None
    key: bytes | None = None
    ca: bytes | None = None


class Front:
    """The running front. It ends when its input closes, so also when `serve` is killed."""

    def __init__(self, settings: Settings) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "triton_omni.triton.front"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for `serve`
        )
        self._lock = threading.Lock()
        self._write(msgspec.json.encode(settings))

    def tell(self, command: Command) -> None:
        """Returns once the front has done it."""
        assert self._process.stdout
        with self._lock:
            self._write(command.encode())
            answer = self._process.stdout.readline().decode().strip()
        if answer != "ok":
            raise SetupError(answer or "the front of Triton's ports stopped unexpectedly")

    def check_running(self) -> None:
        if self._process.poll() is not None:
            raise SetupError("the front of Triton's ports stopped unexpectedly")

    def stop(self, at_once: bool) -> None:
        if not at_once:
            with suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=FLUSH_SECONDS + 1)
        self._process.kill()
        self._process.wait()

    def _write(self, line: bytes) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(line + b"\n")
            self._process.stdin.flush()
