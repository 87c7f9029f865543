"""The whole preset through Triton, beside transformers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.models.conversations import CONVERSATIONS, model_inputs, openai_messages
from tests.models.qwen2_5_omni import reference
from triton_omni.models import catalog
from triton_omni.pipeline.file import read_pipeline
from triton_omni_client import AudioEvent, OmniClient, TextEvent


@pytest.fixture
def client(omni25_server):
    with OmniClient(omni25_server.url) as client:
        yield client


def ask(client, turns, tokens, frames, **more):
    talker = {"temperature": 0, "max_tokens": frames}
    request = {"modalities": ["text", "audio"], "temperature": 0, "max_tokens": tokens, "seed": 0}
    return list(client.stream(messages=openai_messages(turns), stages={"talker": talker}, **request | more))


def inputs_of(folder, turns):
    system_prompt = read_pipeline("qwen2.5-omni", catalog()).system_prompt
    return model_inputs(folder, "Qwen2_5OmniProcessor", turns, system_prompt)


def expect(folder, turns, tokens, frames):
    return reference.expect(folder, inputs_of(folder, turns), tokens, frames)


def spells_its_tokens(folder, turns):
    """Whether the text of the reply's first two tokens is tokenized as those two."""
    tokenizer, model = reference.load(folder)
    ids = model.thinker.generate(**inputs_of(folder, turns), max_new_tokens=2, do_sample=False)[0, -2:]
    return tokenizer.encode(tokenizer.decode(ids, skip_special_tokens=True)) == ids.tolist()


def assert_same(events, expected):
    assert "".join(event.text for event in events if isinstance(event, TextEvent)) == expected.text
    audio = np.concatenate([event.audio.samples for event in events if isinstance(event, AudioEvent)])
    assert reference.difference(audio, expected.audio) < reference.BOUND


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_files_are_seen_and_heard_as_in_transformers(client, tiny_omni25, name):
    expected = expect(tiny_omni25, CONVERSATIONS[name], 6, 12)
    for _ in range(2):  # the second time, from the caches
        assert_same(ask(client, CONVERSATIONS[name], 6, 12), expected)


def test_requests_at_once_are_each_streamed_in_chunks(client, tiny_omni25):
    requests = [([[f"Question {n}. " * (1 + 7 * n)]], 1 + 3 * n, 40) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda request: ask(client, *request), requests))
    for request, events in zip(requests, answers, strict=True):
        assert_same(events, expect(tiny_omni25, *request))
        assert sum(isinstance(event, AudioEvent) for event in events) > 1


def test_a_dictated_reply_is_spoken_as_the_models_own_would_be(client, tiny_omni25):
    turns = next(turns for n in range(40) if spells_its_tokens(tiny_omni25, turns := [[f"Hi {n}"]]))
    expected = expect(tiny_omni25, turns, 2, 6)
    assert_same(ask(client, turns, None, 6, reply=expected.text), expected)
