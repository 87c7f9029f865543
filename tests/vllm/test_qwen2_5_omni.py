"""Qwen2.5-Omni's tests through Triton, with its thinker on vLLM."""

from tests.models.conversations import PHOTO
from tests.models.qwen2_5_omni.test_served import *  # noqa: F403
from tests.models.qwen2_5_omni.test_served import ask, assert_same, expect
from tests.vllm.pressure import CROWD, at_once, hit_rate, preemptions


def test_preempted_and_cached_requests_are_as_in_transformers(client, omni25_server, tiny_omni25):
    def asking(turns):
        return ask(client, turns, 36, 36)  # a frame for each token, so that every state is heard

    # The system prompt takes 3 blocks that all share, and 8 tokens more. That leaves 12 blocks for each.
    crowd, before = [[[text[:-40], PHOTO]] for text in CROWD], preemptions(omni25_server)
    answers = at_once(omni25_server, asking, crowd)
    assert preemptions(omni25_server) > before
    for turns, events in zip(crowd, answers, strict=True):
        assert_same(events, expected := expect(tiny_omni25, turns, 36, 36))
    asking(crowd[-1])
    before = hit_rate(omni25_server)
    assert_same(asking(crowd[-1]), expected)
    assert hit_rate(omni25_server) > before
