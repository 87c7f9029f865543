"""SmolLM2 at 16 bits on llama.cpp's server, on the CPU."""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import cache
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil

from benchmarks.smollm_gguf import write_gguf
from benchmarks.workloads import PROMPTS, USERS, VOICE_TOKENS, numbered
from triton_omni.models.chat.thinker import fetch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROGRAM = "llama-server"
MISSING = (
    f"{PROGRAM} is not on PATH. To get it: micromamba create --prefix .tools/llama "
    "--override-channels --channel conda-forge 'llama.cpp=*=cpu*', and add .tools/llama/bin to PATH."
)
# Each setting's flags, first as it starts and then as it is tried.
_SETTINGS = (
    ("--model BF16.gguf", "--model F16.gguf"),
    ("--flash-attn on", "--flash-attn off"),
    ("--op-offload", "--no-op-offload --device none"),  # whether prompts go through BLAS
    ("--kv-unified", "--no-kv-unified"),
)
_CONTEXT = 512  # for each user
_START_SECONDS = 120


def llama_cpp(checkpoint: Path, prompts: Sequence[str], tokens: int, users: int) -> float:
    """Tokens per second, from `users` who each send the next prompt as their last reply ends.

    It first changes one setting after another, on one round of replies, and keeps each change that is faster.
    """
    with tempfile.TemporaryDirectory() as folder:
        for dtype in ("BF16", "F16"):
            write_gguf(checkpoint, Path(folder, f"{dtype}.gguf"), dtype)

        @cache
        def rate(flags: str, count: int) -> float:
            with _server(Path(folder), users, flags.split()) as port:
                _load(port, numbered("Warm-up", users * PROMPTS[:1]), 2, users)
                return _load(port, prompts[:count], tokens, users)

        best = " ".join(first for first, _ in _SETTINGS)
        for first, other in _SETTINGS:
            best = max(best, best.replace(first, other), key=lambda flags: rate(flags, users))
        print(f"llama.cpp, {users} at a time: {best}", file=sys.stderr)
        return rate(best, len(prompts))


def rates(checkpoint: Path, tokens: int = VOICE_TOKENS) -> dict[int, float]:
    """By the number of users, on the prompts that the engines get. Empty where llama.cpp is not installed."""
    if not shutil.which(PROGRAM):
        print(f"Skipping llama.cpp: {MISSING}", file=sys.stderr)
        return {}
    loads = {1: numbered("Alone", PROMPTS), USERS: numbered("Together", 3 * PROMPTS)}
    return {users: llama_cpp(checkpoint, prompts, tokens, users) for users, prompts in loads.items()}


@contextmanager
def _server(folder: Path, users: int, flags: list[str]) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    # Its default counts the machine's cores, and not those that this process may use.
    threads = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False))
    if not (program := shutil.which(PROGRAM)):
        raise FileNotFoundError(MISSING)
    command = [
        *(Path(program).absolute(), "--host", "127.0.0.1", "--port", port, "--threads", threads),
        *("--parallel", users, "--ctx-size", users * _CONTEXT, "--gpu-layers", 0, "--offline", *flags),
        *("--cache-ram", 0),  # or it would save each finished prompt's state, and none comes twice
    ]
    log = folder / "log.txt"
    with (
        log.open("wb") as file,
        subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, cwd=folder) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{PROGRAM} did not start:\n{log.read_text(errors='replace')[-2000:]}")
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


def _is_ready(port: int) -> bool:
    with suppress(OSError):
        return _call(port, "/health")["status"] == "ok"
    return False


def _load(port: int, prompts: Sequence[str], tokens: int, users: int) -> float:
    def reply(prompt: str) -> int:
        request = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True}
        answer = _call(
            port, "/v1/chat/completions", messages=[{"role": "user", "content": prompt}], **request
        )
        return answer["usage"]["completion_tokens"]

    with ThreadPoolExecutor(users) as pool:
        start = time.perf_counter()
        return sum(pool.map(reply, prompts)) / (time.perf_counter() - start)


def _call(port: int, path: str, **body: Any) -> Any:
    with closing(HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        response = connection.getresponse()
        if response.status != 200:
            raise ConnectionError(f"{PROGRAM} answered {response.status}: {response.read().decode()}")
        return json.load(response)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llama_cpp", description=__doc__)
    parser.add_argument("--tokens", type=int, default=VOICE_TOKENS, help="in each reply (%(default)s)")
    tokens = parser.parse_args().tokens
    for users, rate in rates(fetch(MODEL), tokens).items():
        print(f"{users} at a time: {rate:.3g} tokens per second")


if __name__ == "__main__":
    main()
