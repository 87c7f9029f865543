"""Starting, watching and stopping a Triton process."""

import ctypes
import errno
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO

from triton_omni.protocol.errors import SetupError
from triton_omni.triton.binary import Binary
from triton_omni.triton.status import ModelStatus, read_status

_SHM = Path("/dev/shm")
_SHM_FOR_A_MODEL = 16 * 2**20
_GRACE_SECONDS = 5
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Address:
    host: str
    http_port: int
    grpc_port: int
    metrics_port: int

    @classmethod
    def unused(cls) -> "Address":
        sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
        ports = [each.getsockname()[1] for each in sockets]
        for each in sockets:
            each.close()
        return cls("127.0.0.1", *ports)

    @property
    def ports(self) -> dict[str, int]:
        return {"http": self.http_port, "grpc": self.grpc_port, "metrics": self.metrics_port}

    def check_free(self) -> None:
        if len(set(self.ports.values())) < len(self.ports):
            raise SetupError("--http-port, --grpc-port and --metrics-port must differ")
        for name, port in self.ports.items():
            try:
                socket.create_server((self.host, port)).close()
            except (OSError, OverflowError) as error:
                if getattr(error, "errno", None) == errno.EADDRINUSE:
                    raise SetupError(
                        f"port {port} is in use; free it, or choose another with --{name}-port"
                    ) from None
                raise SetupError(
                    f"cannot listen on {self.host}:{port} ({error}); check --host and --{name}-port"
                ) from None


class Server:
    def __init__(self, binary: Binary, repository: Path, models: Sequence[str], address: Address, log: Path):
        if (free := shutil.disk_usage(_SHM).free) < (needed := _SHM_FOR_A_MODEL * (len(models) + 2)):
            raise SetupError(
                f"{_SHM} has {free >> 20} MB free, and Triton needs {needed >> 20}; "
                "in Docker, pass --shm-size=1g"
            )
        self.address, self.log = address, log
        self._models = models
        self._statuses: SimpleQueue[ModelStatus] = SimpleQueue()
        self._errors: deque[str] = deque(maxlen=1)
        self._shm_prefix = f"triton-omni-{secrets.token_hex(6)}-"
        # No client may use these. The secret is thrown away, and is no token: it shows in argv.
        closed = f"model-repository,shared-memory,logging,trace:closed={secrets.token_hex(16)}"
        command = [
            *binary.command,
            f"--model-repository={repository}",
            "--disable-auto-complete-config",
            f"--model-load-thread-count={len(models)}",
            f"--exit-timeout-secs={_GRACE_SECONDS}",
            f"--backend-config=python,shm-region-prefix-name={self._shm_prefix}",
            f"--backend-config=python,shm-default-byte-size={_SHM_FOR_A_MODEL}",
            f"--backend-config=python,thread-pool-size={max(32, 4 * len(models))}",
            f"--http-restricted-api={closed}",
            f"--grpc-restricted-protocol={closed}",
            *(f"--{name}-address={address.host}" for name in address.ports),
            *(f"--{name}-port={port}" for name, port in address.ports.items()),
        ]
        prctl = ctypes.CDLL(None).prctl
        self._process = subprocess.Popen(
            command,
            env=binary.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is for us, and the group holds the stubs too
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        self._reader = threading.Thread(target=self._read, args=(self._process.stdout,), daemon=True)
        self._reader.start()

    def wait_until_ready(self, on_loaded: Callable[[str], None]) -> None:
        loading = set(self._models)
        while loading or not self._answers():
            try:
                status = self._statuses.get(timeout=0.05)
            except Empty:
                if not self._reader.is_alive() and self._statuses.empty():
                    raise self._stopped("while starting") from None
                continue
            if status.state == "failed":
                raise SetupError(f"{status.model} failed to load: {status.cause}")
            loading.discard(status.model)
            on_loaded(status.model)

    def wait(self) -> None:
        """Until Triton ends by itself, which is a fault."""
        self._process.wait()
        raise self._stopped("unexpectedly")

    def stop(self, at_once: bool = False) -> None:
        try:
            if not at_once:
                self._process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_GRACE_SECONDS + 5)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            for region in _SHM.glob(f"{self._shm_prefix}*"):  # first, since another signal may cut this short
                region.unlink(missing_ok=True)
            self._process.wait()

    def _answers(self) -> bool:
        connection = HTTPConnection(self.address.host, self.address.http_port, timeout=2)
        try:
            connection.request("GET", "/v2/health/ready")
            return connection.getresponse().status == 200
        except (OSError, HTTPException):
            return False
        finally:
            connection.close()

    def _read(self, output: IO[bytes]) -> None:
        with output, self.log.open("wb", buffering=0) as log:
            for raw in output:
                log.write(raw)
                line = raw.decode(errors="replace").strip()
                if status := read_status(line):
                    self._statuses.put(status)
                elif failure := re.search(r"failed to load '([^']+)' version \d+: (.*)", line):
                    self._statuses.put(ModelStatus(failure[1], "failed", _explain(failure[2])))
                elif re.match(r"E\d{4} (?!.*CudaDriverHelper)|error|.*: error while loading", line):
                    self._errors.append(line.split("] ", 1)[-1].strip('"'))

    def _stopped(self, when: str) -> SetupError:
        code = self._process.wait()
        if code < 0:
            cause = signal.strsignal(-code)
        else:
            cause = self._errors[0] if self._errors else f"exit code {code}"
        return SetupError(f"Triton stopped {when} ({cause}); its log is {self.log}")


def _explain(failure: str) -> str:
    if "not healthy" in failure or "Unhealthy" in failure:
        return "its process died, most often for lack of memory"
    return failure.rstrip('"')
