"""The native and vLLM thinkers beside llama.cpp, on the same weights. Run it where vLLM is installed."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch

from benchmarks import llama_cpp
from benchmarks.running import DEVICE, apart, server
from benchmarks.workloads import PROMPTS, USERS, VOICE_TOKENS, numbered
from triton_omni.cli.measure import Report
from triton_omni.engines.decoder.sequence import Sampling
from triton_omni.engines.prefix import Chain
from triton_omni.engines.thinker.engine import Generation
from triton_omni.engines.thinker.loading import open_engine, read_source
from triton_omni.engines.thinker.prompt import Prompt
from triton_omni.engines.thinker.tokenizer import ChatTokenizer
from triton_omni.models.chat.thinker import fetch
from triton_omni.protocol.kinds import StageConfig

TURNS, TAP_TARGET, TURN_TARGET = 10, 5, 2
REPLY = "That is a good question, and it has a long answer, which I will give you another day."
LENGTH = {"temperature": 0, "min_tokens": VOICE_TOKENS, "max_tokens": VOICE_TOKENS}


def served(engine: str, model: str) -> tuple[Report, Report, float, float]:
    """Through Triton: one user, all users, and the seconds to the first token in the first and last turns."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        print(f"stages: {{thinker: {{kind: chat.thinker, engine: {engine}}}}}", file=file, flush=True)
        with server(file.name, f"--model={model}") as load:
            load(numbered("Warm-up", PROMPTS), USERS, warm=False, **LENGTH)
            alone = load(numbered("Alone", PROMPTS), 1, warm=False, **LENGTH)
            together = load(numbered("Together", 3 * PROMPTS), USERS, warm=False, **LENGTH)
            first, last = zip(*(conversation(load, number) for number in range(5)), strict=True)
    return alone, together, statistics.median(first), statistics.median(last)


def conversation(load: Callable[..., Report], number: int) -> tuple[float, float]:
    """Replies are not the model's own, so each turn computes the reply before it as well as its question."""
    messages: list[dict[str, str]] = []
    times = []
    for prompt in numbered(f"Talk {number},", (2 * PROMPTS)[:TURNS]):
        (sample,) = load([prompt], 1, warm=False, messages=messages or None, max_tokens=1).samples
        times.append(sample.total)
        messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": REPLY}]
    return times[0], times[-1]


@torch.inference_mode()
def tap_cost(model: str) -> dict[int, float]:
    """For each number of users, the percent by which vLLM's steps take longer when every row is tapped.

    The two take turns on one engine, so that a busy machine slows both alike.
    """
    folder = fetch(model)
    tokenizer = ChatTokenizer(folder)
    gpus = (0,) if DEVICE == "cuda" else ()
    stage = StageConfig(model, "cuda:0" if gpus else "cpu", gpus=gpus, engine="vllm")
    engine = open_engine(stage, read_source(folder, tokenizer))

    def seconds(prompts: list[str], tapped: int) -> float:
        began = time.perf_counter()
        for prompt in prompts:
            ids = tokenizer.encode_in("{}", prompt)
            engine.add(Generation(Prompt(ids), Sampling(16, ignore_eos=True), 0, Chain(ids), tapped))
        while engine.step():
            pass
        return time.perf_counter() - began

    costs = {}
    for users in (1, USERS):
        ratios = []
        for turn in range(21):
            times = {rows: seconds(PROMPTS[:users], rows) for rows in ((0, 2**20), (2**20, 0))[turn % 2]}
            ratios.append(times[2**20] / times[0])
        costs[users] = 100 * (statistics.median(ratios[1:]) - 1)
    return costs


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engines", description=__doc__)
    parser.add_argument("--model", default=llama_cpp.MODEL)
    model = parser.parse_args().model
    runs = [served(engine, model) for engine in ("native", "vllm")]
    costs = apart(tap_cost, model)
    theirs = llama_cpp.rates(fetch(model)) if model == llama_cpp.MODEL and DEVICE == "cpu" else {}

    def row(*cells: str) -> None:
        print("|", " | ".join(cells), "|")

    row("work", "native", "vLLM", "llama.cpp", "target")
    row(*5 * ["---"])
    for count, users, reports in (
        (1, "1 user", [run[0] for run in runs]),
        (USERS, f"{USERS} users", [run[1] for run in runs]),
    ):
        firsts = (f"{1000 * each.first_text.p50:,.0f} ms" if each.first_text else "" for each in reports)
        row(f"{users}: first token", *firsts, "", "")
        rates = (f"{each.tokens_per_second:.3g}" for each in reports)
        row(f"{users}: tokens per second", *rates, f"{theirs[count]:.3g}" if theirs else "not run", "")
    turns = (f"{1000 * last:.0f} / {1000 * first:.0f} ms = {last / first:.2f}" for *_, first, last in runs)
    row(f"first token, turn {TURNS} over turn 1", *turns, "", f"at most {TURN_TARGET}")
    for count, cost in costs.items():
        work = f"tapping every row, batch of {count}: added time"
        row(work, "", f"{cost:.1f}%", "", f"under {TAP_TARGET}%")
    slow_turn = any(last > TURN_TARGET * first for *_, first, last in runs)
    return int(slow_turn or max(costs.values()) >= TAP_TARGET)


if __name__ == "__main__":
    sys.exit(main())
