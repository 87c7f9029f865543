"""The baselines: transformers' `generate`, one request at a time, on its fastest plain settings."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from piper import PiperVoice
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3OmniMoeForConditionalGeneration

from benchmarks.workloads import OMNI_FRAMES, OMNI_TOKENS, PROMPTS, VOICE_TOKENS

DTYPES = (torch.float32, torch.bfloat16)


class Baseline(NamedTuple):
    settings: str
    first_audio: float  # seconds, the median
    throughput: float  # tokens, or seconds of audio, in a second; the same for any number of users


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def warm_seconds(work: Callable[[], object]) -> float:
    return min(seconds_of(work) for _ in range(3))


def _ids(tokenizer: Any, prompt: str, device: str) -> Any:
    turn = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt").to(device)


@torch.inference_mode()
def voice(chat_model: Path, piper_voice: Path, device: str) -> Baseline:
    """Write the reply, then speak it. Its first audio is Piper's first sentence, not the whole."""
    tokenizer, piper = AutoTokenizer.from_pretrained(chat_model), PiperVoice.load(piper_voice)
    models = {
        dtype: AutoModelForCausalLM.from_pretrained(chat_model, dtype=dtype).to(device) for dtype in DTYPES
    }

    def write(dtype: torch.dtype, prompt: str, tokens: int) -> str:
        ids = _ids(tokenizer, prompt, device)
        reply = models[dtype].generate(**ids, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
        return tokenizer.decode(reply[0, -tokens:], skip_special_tokens=True)

    best = min(DTYPES, key=lambda dtype: warm_seconds(partial(write, dtype, PROMPTS[0], 24)))
    list(piper.synthesize(PROMPTS[0]))
    writing, first_audio = [], []
    for prompt in PROMPTS:
        start = time.perf_counter()
        text = write(best, prompt, VOICE_TOKENS)
        writing.append(time.perf_counter() - start)
        next(iter(piper.synthesize(text)))
        first_audio.append(time.perf_counter() - start)
    return Baseline(_name(best), statistics.median(first_audio), VOICE_TOKENS / statistics.median(writing))


@torch.inference_mode()
def omni(folder: Path, device: str) -> Baseline:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = Qwen3OmniMoeForConditionalGeneration.from_pretrained(folder, dtype=torch.bfloat16).to(device)

    def speak(prompt: str, tokens: int, frames: int) -> float:
        # transformers speaks all but its last token, and decodes all but its last frame.
        _, audio = model.generate(
            **_ids(tokenizer, prompt, device),
            thinker_do_sample=False,
            thinker_eos_token_id=None,
            thinker_max_new_tokens=tokens + 1,
            talker_min_new_tokens=frames + 1,
            talker_max_new_tokens=frames + 1,
        )
        return audio.numel() / 24000

    def set_vocoder(dtype: torch.dtype) -> float:
        model.code2wav.to(dtype)
        codes = torch.randint(2048, (1, 16, OMNI_FRAMES // 2), device=device)
        return warm_seconds(lambda: model.code2wav(codes))

    def set_decoders(setting: tuple[torch.dtype, str]) -> float:
        for part in (model.thinker, model.talker):
            part.to(setting[0]).set_experts_implementation(setting[1])
        return warm_seconds(lambda: speak(PROMPTS[0], 2, 4))

    vocoder = min(DTYPES, key=set_vocoder)
    set_vocoder(vocoder)
    decoders = min(product(DTYPES, ("eager", "grouped_mm")), key=set_decoders)
    set_decoders(decoders)
    runs = []
    for prompt in PROMPTS[:3]:
        start = time.perf_counter()
        audio_seconds = speak(prompt, OMNI_TOKENS, OMNI_FRAMES)
        runs.append(time.perf_counter() - start)
    settings = f"{_name(decoders[0])} with {decoders[1]} experts, code2wav in {_name(vocoder)}"
    return Baseline(settings, statistics.median(runs), audio_seconds / statistics.median(runs))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
