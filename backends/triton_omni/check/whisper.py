"""The listener against transformers."""

from collections.abc import Iterator

from transformers import WhisperForConditionalGeneration, WhisperProcessor

from triton_omni.check import files
from triton_omni.check.bench import MOST_DEPARTURES, Bench, departures
from triton_omni.check.findings import Comparison, Finding
from triton_omni.check.line import Line, Request, loaders
from triton_omni.protocol.messages import Transcript

_KIND, _SEEDS = "whisper.listener", range(4)


def run(bench: Bench) -> Iterator[Finding]:
    folder = bench.tiny(_KIND)
    model, processor = (
        kind.from_pretrained(folder) for kind in (WhisperForConditionalGeneration, WhisperProcessor)
    )
    mels = processor([files.sound(seed) for seed in _SEEDS], sampling_rate=files.RATE, return_tensors="pt")
    # The listener writes no special token, which a trained Whisper needs no telling.
    special = range(model.config.eos_token_id + 1, model.config.vocab_size)
    ids = model.generate(
        **mels, language="en", suppress_tokens=[*model.generation_config.suppress_tokens, *special]
    )
    expected = processor.batch_decode(ids, skip_special_tokens=True)
    for dtype in bench.dtypes:
        wants = frozenset({"transcript"})
        requests = [Request("", [{"language": "en"}], wants, (files.recording(seed),)) for seed in _SEEDS]
        with Line(loaders(bench.stage(folder, dtype=dtype), _KIND), bench.device) as line:
            line.run(requests)
        heard = [each.all(Transcript)[0].text for each in requests]
        error = departures(zip(heard, expected, strict=True))
        yield Comparison(f"listener in {dtype}, letters", error, MOST_DEPARTURES[dtype])
