"""An omni model's three stages, with requests that share their batches, against transformers on the CPU."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from triton_omni.check import files
from triton_omni.check.bench import MOST_DEPARTURES, Bench, departures, distance
from triton_omni.check.findings import Comparison, Finding
from triton_omni.check.line import Line, Request, loaders

TOKENS = 4
_QUESTIONS = ("What is this?", "Hello there", "Tell me a story about a mountain.", "Why?", "Good night")


class Reference(Protocol):
    kinds: tuple[str, str, str]
    frames: int
    most_audio_error: dict[str, float]  # by dtype
    folder: Path
    model: Any
    tap: int

    def speak(self, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Greedily: the reply's `TOKENS` tokens, and codes [frames, groups]."""

    def sound(self, codes: Tensor) -> Tensor: ...


def compare(bench: Bench, reference: Reference) -> Iterator[Finding]:
    thinker, talker, vocoder = (kind.partition(".")[2] for kind in reference.kinds)
    expected: list[tuple[Tensor, Tensor, Tensor]] = []
    table = reference.model.thinker.get_input_embeddings().weight
    for dtype in bench.dtypes:
        spans = "device" if dtype == "float32" else "host"
        config = bench.stage(reference.folder, dtype=dtype, spans=spans, max_batch_size=4, max_model_len=1024)
        taken = bench.release()
        with Line(loaders(config, *reference.kinds), bench.device) as line:
            requests = _ask(line, reference)
            if bench.on_gpu and dtype == "bfloat16":
                line.operate("sleep")
                yield Comparison("MiB that sleeping stages keep", (bench.release() - taken) / 2**20, 1)
                line.operate("wake")
                requests = _ask(line, reference)
        expected = expected or [_expect(reference, each) for each in requests]
        states, replies, codes = zip(*expected, strict=True)

        # In bfloat16 a few rows choose other experts, so there the middle row counts.
        errors = [
            torch.tensor(list(map(distance, each.rows("prompt.hidden"), rows)))
            for each, rows in zip(requests, states, strict=True)
        ]
        error = max(float(each.max() if dtype == "float32" else each.median()) for each in errors)
        bound = 1e-3 if dtype == "float32" else 0.05
        yield Comparison(f"{thinker} in {dtype}, states of text, a picture and a recording", error, bound)
        said = [torch.cdist(each.rows("reply.embed").float(), table).argmin(1).tolist() for each in requests]
        error = departures(zip(said, [reply.tolist() for reply in replies], strict=True))
        yield Comparison(f"{thinker} in {dtype}, tokens", error, MOST_DEPARTURES[dtype])
        spoken = [each.rows("codes") for each in requests]
        error = departures(
            (a.flatten().tolist(), b.flatten().tolist()) for a, b in zip(spoken, codes, strict=True)
        )
        yield Comparison(f"{talker} in {dtype}, codes", error, MOST_DEPARTURES[dtype])
        heard = torch.cat([each.audio for each in requests[:2]])
        error = distance(heard, torch.cat([reference.sound(each) for each in spoken[:2]]))
        yield Comparison(f"{vocoder} in {dtype}, streamed audio", error, reference.most_audio_error[dtype])


def _ask(line: Line, reference: Reference) -> list[Request]:
    params = [{"temperature": 0, "max_tokens": most} for most in (TOKENS, reference.frames)]
    wants = frozenset({"audio", "prompt.hidden"})
    requests = [Request(question, [*params, {}], wants) for question in _QUESTIONS]
    requests[0].media = files.recording(), files.photo()
    line.run(requests)
    return requests


def _expect(reference: Reference, request: Request) -> tuple[Tensor, Tensor, Tensor]:
    """The prompt's states, the reply's tokens, and the codes."""
    ids = request.rows("prompt.ids")[None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs |= files.model_inputs(reference.folder) if request.media else {}
    states = reference.model.thinker(**inputs, output_hidden_states=True).hidden_states[reference.tap][0]
    return states, *reference.speak(inputs)
