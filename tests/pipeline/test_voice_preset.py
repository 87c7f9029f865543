"""The default pipeline, with its real models."""

import pytest

from triton_omni_client import OmniClient


@pytest.fixture
def client(voice_server):
    with OmniClient(voice_server.url) as client:
        yield client


def test_a_plain_question_gets_a_short_answer(client):
    response = client.generate("What is machine learning?")
    assert response.finish_reason == "stop"
    assert 5 < len(response.text.split()) < 50


def test_a_user_who_asks_for_a_long_answer_gets_one(client):
    response = client.generate("Tell me a long story about a dragon.", max_tokens=90)
    assert response.finish_reason == "length"
