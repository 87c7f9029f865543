"""Starting and stopping a Triton process."""

import errno
import json
import re
import secrets
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO

from triton_omni.pipeline.spec import Pipeline
from triton_omni.protocol.errors import SetupError
from triton_omni.triton import sweeper
from triton_omni.triton.binary import Binary
from triton_omni.triton.log import Log
from triton_omni.triton.status import ModelStatus, read_status
from triton_omni.triton.watch import Watch

_SHM_FOR_A_MODEL = 16 * 2**20
_EXIT_SECONDS = 3
_HEADER = "supervisor"


@dataclass(frozen=True)
class Address:
    host: str
    http_port: int
    grpc_port: int
    metrics_port: int
    # For the gRPC port: PEM files. With `ca`, a client needs a certificate that it has signed.
    cert: Path | None = None
    key: Path | None = None
    ca: Path | None = None

    @classmethod
    def unused(cls) -> "Address":
        sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
        ports = [each.getsockname()[1] for each in sockets]
        for each in sockets:
            each.close()
        return cls("127.0.0.1", ports[0], ports[1], ports[2])

    @property
    def ports(self) -> dict[str, int]:
        return {"http": self.http_port, "grpc": self.grpc_port, "metrics": self.metrics_port}

    @property
    def flags(self) -> list[str]:
        flags = [f"--{name}-address={self.host}" for name in self.ports]
        flags += [f"--{name}-port={port}" for name, port in self.ports.items()]
        if self.cert:
            flags += ["--grpc-use-ssl=1", f"--grpc-server-cert={self.cert}", f"--grpc-server-key={self.key}"]
        return flags + ([f"--grpc-root-cert={self.ca}", "--grpc-use-ssl-mutual=1"] if self.ca else [])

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


def check_certificate(cert: Path | None, key: Path | None, ca: Path | None = None) -> None:
    if not (cert or key or ca):
        return
    if not (cert and key):
        raise SetupError("TLS needs both --tls-cert and --tls-key")
    try:
        ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=ca).load_cert_chain(cert, key, "")
    except OSError as error:
        raise SetupError(f"the --tls files are not a certificate and its key in PEM ({error})") from None


def pool_flags(pipeline: Pipeline) -> list[str]:
    """A span between GPUs takes three buffers from Triton's pool on the thinker's, which has 64 MB."""
    thinkers = (each for each in pipeline.replicas() if pipeline.stages[each.stage].is_thinker)
    gpus = {each.gpus[0] for each in thinkers if each.gpus and pipeline.spans == "device"}
    return [f"--cuda-memory-pool-byte-size={gpu}:{2**29}" for gpu in sorted(gpus)]


class Server:
    """It serves `scratch/models`. Once it has stopped, or this process has died, nothing of it is left."""

    def __init__(
        self,
        binary: Binary,
        scratch: Path,
        models: Sequence[str],
        address: Address,
        log: Log,
        flags: Sequence[str],
    ) -> None:
        if (free := shutil.disk_usage(sweeper.SHM).free) < (needed := _SHM_FOR_A_MODEL * (len(models) + 2)):
            raise SetupError(
                f"{sweeper.SHM} has {free >> 20} MB free, and Triton needs {needed >> 20}; "
                "in Docker, pass --shm-size=1g"
            )
        self.address, self.log, self.models = address, log, models
        self.watch = Watch.create(scratch / "watch")
        self.shm_prefix = f"triton-omni-{secrets.token_hex(6)}-"
        self._statuses: SimpleQueue[ModelStatus] = SimpleQueue()
        self._errors: deque[str] = deque(maxlen=1)
        self._secret = secrets.token_hex(16)  # it shows in argv, so it is none of the tokens
        command = [
            *binary.command,
            f"--model-repository={scratch / 'models'}",
            "--model-control-mode=explicit",
            "--load-model=*",
            "--disable-auto-complete-config",
            f"--model-load-thread-count={len(models)}",
            f"--exit-timeout-secs={_EXIT_SECONDS}",
            f"--backend-config=python,shm-region-prefix-name={self.shm_prefix}",
            f"--backend-config=python,shm-default-byte-size={_SHM_FOR_A_MODEL}",
            # Two for each link. A stage that dies in a call keeps that call's thread for good.
            f"--backend-config=python,thread-pool-size={32 + 2 * len(models)}",
            *(
                f"--{flag}={apis}"
                for flag in ("http-restricted-api", "grpc-restricted-protocol")
                for apis in (
                    f"model-repository:{_HEADER}={self._secret}",
                    f"shared-memory,logging,trace:closed={secrets.token_hex(16)}",
                )
            ),
            *address.flags,
            *flags,
        ]
        self._process = subprocess.Popen(
            command,
            env=binary.environment | self.watch.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is for us, and the session holds the stubs too
        )
        self.pid = self._process.pid
        self._sweeper = subprocess.Popen(
            [sys.executable, "-IS", sweeper.__file__, str(self.pid), self.shm_prefix, str(scratch)],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, args=(self._process.stdout,), daemon=True)
        self._reader.start()

    def wait_until_ready(self, on_loaded: Callable[[str], None]) -> None:
        loading = set(self.models)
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

    def check_running(self) -> None:
        if self._process.poll() is not None:
            raise self._stopped("unexpectedly")

    def change(self, model: str, action: str) -> str | None:
        """`load` or `unload` it, and wait for that. Gives the cause of a failure."""
        try:
            status, body = self._http("POST", f"/v2/repository/models/{model}/{action}", None)
            return None if status == 200 else _explain(json.loads(body)["error"].partition("\n")[0])
        except (OSError, HTTPException, ValueError) as error:
            return str(error)

    def stop(self, at_once: bool = False) -> None:
        try:
            if not at_once:
                self._process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_EXIT_SECONDS + 2)
        finally:
            self._sweeper.communicate()
            self._process.kill()
            self._process.wait()
            self._reader.join(1)
            self.log.close()

    def _answers(self) -> bool:
        try:
            # Not `ready`, which a newer Triton withholds while a stage on another server is missing.
            return self._http("GET", "/v2/health/live", 2)[0] == 200
        except (OSError, HTTPException):
            return False

    def _http(self, method: str, path: str, timeout: float | None) -> tuple[int, bytes]:
        with closing(HTTPConnection(self.address.host, self.address.http_port, timeout)) as connection:
            connection.request(method, path, headers={_HEADER: self._secret})
            response = connection.getresponse()
            return response.status, response.read()

    def _read(self, output: IO[bytes]) -> None:
        with output:
            for raw in output:
                self.log.write(raw)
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
