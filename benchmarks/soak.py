"""Send mixed requests to the tiny `any-to-any` preset, abort a tenth, and check replies and memory."""

import argparse
import asyncio
import io
import random
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from PIL import Image

from triton_omni.cli.launch import launched
from triton_omni.cli.options import add_pipeline_arguments
from triton_omni.triton.server import Address, Server
from triton_omni.triton.tokens import operator_token
from triton_omni_client import AsyncOmniClient, AudioEvent, DoneEvent, ImageEvent, OmniError, TextEvent

_KINDS = 60  # of requests, each with its own reply
_MIXES = (["text"], ["text"], ["text", "audio"], ["audio"], ["text"], ["text", "audio", "image"])
_WARM = 500
_GROWTH = 1.05


class Made(NamedTuple):
    text: str
    audio: Any
    image: Any
    reason: str


def request_of(kind: int) -> dict[str, Any]:
    """Greedy, since rounding differs with the batch, and would now and then change a draw."""
    return {
        "text": f"Request {kind}: " + "tell me more. " * (kind % 7),
        "modalities": _MIXES[kind % len(_MIXES)],
        "seed": kind,
        "temperature": 0,
        "max_tokens": 4 + kind % 9,
        "stages": {
            "talker": {"max_tokens": 3 + kind % 4, "temperature": 0},
            "diffusion": {"height": 32, "width": 32, "num_inference_steps": 2},
        },
    }


async def ask(client: AsyncOmniClient, request: dict[str, Any], abort_after: int | None = None) -> Made:
    text, chunks, image, reasons = "", [np.zeros(0, np.float32)], None, []
    events, count = client.stream(acknowledge=True, timeout=300, **request), 0
    async for event in events:
        if count == abort_after:
            events.abort()
        count += 1
        match event:
            case TextEvent():
                text += event.text
            case AudioEvent():
                chunks.append(event.audio.samples)
            case ImageEvent():
                image = np.asarray(Image.open(io.BytesIO(event.image.data))).astype(int)
            case DoneEvent():
                reasons.append(event.finish_reason)
    return Made(text, np.concatenate(chunks), image, "+".join(reasons))


def agrees(made: Made, alone: Made) -> bool:
    if made.reason != "abort" and (
        (made.text, len(made.audio), made.image is None, made.reason)
        != (alone.text, len(alone.audio), alone.image is None, alone.reason)
    ):
        return False
    return (
        alone.text.startswith(made.text)
        and len(made.audio) <= len(alone.audio)
        and np.allclose(made.audio, alone.audio[: len(made.audio)], atol=1e-3)
        and (made.image is None or (alone.image is not None and np.abs(made.image - alone.image).max() <= 2))
    )


def levels(server: Server) -> dict[str, int]:
    triton = psutil.Process(server.pid)
    regions = Path("/dev/shm").glob(f"{server.shm_prefix}*")
    return {
        "memory": sum(each.memory_info().rss for each in (triton, *triton.children(recursive=True))),
        "/dev/shm": sum(region.stat().st_size for region in regions),
    }


async def cost_of_a_token(client: AsyncOmniClient, server: Server, tokens: int, replies: int) -> float:
    """In seconds of the CPU that `omni`'s process uses."""
    beat = server.watch.last_beat("omni")
    assert beat
    before = sum(psutil.Process(beat.pid).cpu_times()[:2])
    for _ in range(replies):
        await ask(client, {"text": "Hi", "max_tokens": tokens, "ignore_eos": True})
    return (sum(psutil.Process(beat.pid).cpu_times()[:2]) - before) / (tokens * replies)


async def soak(server: Server, requests: int, users: int) -> bool:
    chance, outcomes = random.Random(0), Counter[str]()

    async def use(left: list[int]) -> None:
        while left:
            kind = left.pop()
            request = request_of(kind)
            if chance.random() < 0.1:
                request["text"] = iter([request["text"][:9], request["text"][9:]])
            try:
                made = await ask(client, request, chance.randrange(3) if len(left) % 10 == 0 else None)
                outcomes[made.reason if agrees(made, alone[kind]) else "wrong"] += 1
            except OmniError as error:
                outcomes[str(error)] += 1

    async def send(count: int) -> dict[str, int]:
        left = [chance.randrange(_KINDS) for _ in range(count)]
        await asyncio.gather(*(use(left) for _ in range(users)))
        return levels(server)

    async with AsyncOmniClient(f"127.0.0.1:{server.address.grpc_port}", token=operator_token()) as client:
        alone = [await ask(client, request_of(kind)) for kind in range(_KINDS)]
        began = time.monotonic()
        warm, last = await send(_WARM), await send(requests - _WARM)
        print(f"{requests} requests, {users} at once, in {time.monotonic() - began:.0f} s: {dict(outcomes)}")
        status = await client.status()
        short, long = [await cost_of_a_token(client, server, *each) for each in ((200, 20), (2000, 2))]
    for name in warm:
        change = f"{last[name] / warm[name] - 1:+.1%}"
        print(f"{name}: {warm[name] >> 20} MiB after {_WARM}, {last[name] >> 20} MiB at the end ({change})")
    print(f"omni's CPU for a token: {1e6 * short:.0f} µs at 200 tokens, {1e6 * long:.0f} µs at 2,000")
    return (
        outcomes.keys() <= {"stop", "length", "abort"}
        and not status.active_requests
        and all(last[name] <= _GROWTH * warm[name] for name in warm)
        and long <= _GROWTH * short
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--users", type=int, default=128)
    args = parser.parse_args()
    add_pipeline_arguments(launching := argparse.ArgumentParser())
    pipeline = launching.parse_args(["any-to-any", "--tiny", "--device=cpu"])
    with launched(pipeline, Address.unused()) as (_, server):
        return int(not asyncio.run(soak(server, args.requests, args.users)))


if __name__ == "__main__":
    sys.exit(main())
