"""Run the same weights and lengths through plain scripts and through the server, and print the table."""

import argparse
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import plain
from benchmarks.drawing import plain_drawing, write_drawer
from benchmarks.real_size import write_real_size
from benchmarks.running import DEVICE, apart, server
from benchmarks.workloads import (
    DRAWING,
    GUIDANCE,
    OMNI_FRAMES,
    OMNI_TOKENS,
    PROMPTS,
    USERS,
    VOICE_TOKENS,
    numbered,
)
from triton_omni.cli.measure import Report
from triton_omni.models import catalog
from triton_omni.pipeline.file import read_pipeline


class Row(NamedTuple):
    work: str
    plain: str
    server: str
    ratio: float
    target: float


def sooner(work: str, baseline: plain.Baseline, report: Report, target: float) -> Row:
    assert report.first_audio is not None
    theirs, ours = baseline.first_audio, report.first_audio.p50
    return Row(work, f"{1000 * theirs:,.0f} ms", f"{1000 * ours:,.0f} ms", theirs / ours, target)


def more(work: str, baseline: plain.Baseline, ours: float, target: float) -> Row:
    return Row(work, f"{baseline.throughput:.3g}", f"{ours:.3g}", ours / baseline.throughput, target)


def voice() -> Iterator[Row]:
    kinds = catalog()
    pipeline = read_pipeline("voice", kinds)
    files = [
        kinds[pipeline.stages[name].kind].fetch(pipeline.model_of(name)) for name in ("thinker", "talker")
    ]
    baseline = apart(plain.voice, *files, DEVICE)
    print(f"plain voice: {baseline.settings}", file=sys.stderr)
    length = {"temperature": 0, "min_tokens": VOICE_TOKENS, "max_tokens": VOICE_TOKENS}
    with server("voice") as load:
        spoken = load(PROMPTS, 1, modalities=["text", "audio"], **length)
        written = load(numbered("Q", 3 * PROMPTS), USERS, **length)
    yield sooner(f"`voice`, {VOICE_TOKENS}-token reply: first audio", baseline, spoken, 5)
    yield more(
        f"`voice`, text only, {USERS} users: tokens per second", baseline, written.tokens_per_second, 5
    )


def omni(folder: Path) -> Iterator[Row]:
    if not folder.exists():
        print(f"Writing 9 GB of random weights to {folder}", file=sys.stderr)
        apart(write_real_size, folder)
    baseline = apart(plain.omni, folder, DEVICE)
    print(f"plain Qwen3-Omni: {baseline.settings}", file=sys.stderr)
    request = {
        "modalities": ["text", "audio"],
        "temperature": 0,
        "max_tokens": OMNI_TOKENS,
        "ignore_eos": True,
        "stages": {"talker": {"max_tokens": OMNI_FRAMES, "ignore_eos": True}},
    }
    with server(
        "qwen3-omni", f"--model={folder}", "--set=talker.gpus=[0]", "--set=code2wav.gpus=[0]"
    ) as load:
        alone, together = load(PROMPTS[:3], 1, **request), load(numbered("Q", PROMPTS), USERS, **request)
    yield sooner(f"Qwen3-Omni, {OMNI_FRAMES} frames: first audio", baseline, alone, 8)
    yield more("the same, 1 user: audio seconds per second", baseline, alone.audio_seconds_per_second, 1.2)
    yield more(
        f"the same, {USERS} users: audio seconds per second", baseline, together.audio_seconds_per_second, 2.5
    )


def diffusion(folder: Path) -> Iterator[Row]:
    if not folder.exists():
        apart(write_drawer, folder)
    dtype, theirs = apart(plain_drawing, folder, DEVICE)
    print(f"plain Diffusers: {dtype}", file=sys.stderr)
    request = {"modalities": ["image"], "stages": {"diffusion": DRAWING | {"guidance_scale": GUIDANCE}}}
    with server("qwen-image", f"--model={folder}") as load:
        first, *later = (sample.total for sample in load(PROMPTS, 1, warm=False, **request).samples)
        together = load(numbered("Q", 2 * PROMPTS), USERS, warm=False, **request)
    ours, rate = statistics.median(later), together.requests_per_second
    yield Row(
        "Qwen-Image, 1 user: time for a picture", f"{theirs:.2f} s", f"{ours:.2f} s", theirs / ours, 1 / 1.05
    )
    yield Row(
        f"the same, {USERS} users: pictures per second",
        f"{1 / theirs:.3g}",
        f"{rate:.3g}",
        rate * theirs,
        1.2,
    )
    yield Row(
        "the first request after ready, against the later ones", "", f"{first:.2f} s", ours / first, 1 / 1.1
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", choices=["voice", "qwen3-omni", "diffusion"])
    default = Path.home() / ".cache" / "triton-omni"
    parser.add_argument("--weights", type=Path, default=default, help="where the random models are kept")
    args = parser.parse_args()
    weights = args.weights.absolute()
    suites = {
        "voice": voice(),
        "qwen3-omni": omni(weights / "qwen3-omni-real-size"),
        "diffusion": diffusion(weights / "qwen-image-100m"),
    }
    rows = [row for name, suite in suites.items() if args.only in (None, name) for row in suite]
    print("| work | plain script | server | times better | target |\n| --- | --- | --- | --- | --- |")
    for row in rows:
        print(f"| {row.work} | {row.plain} | {row.server} | {row.ratio:.2f} | {row.target:.2g} |")
    return int(any(row.ratio < row.target for row in rows))


if __name__ == "__main__":
    sys.exit(main())
