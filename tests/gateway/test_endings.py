"""Requests that end early: a gateway that stops, and a talker that is cut short."""

import psutil

from tests.gateway.calls import connect, user
from tests.gateway.web import gateway, openai_at


def test_a_realtime_response_is_finished_before_the_gateway_stops(omni_server):
    before = set(psutil.Process().children())
    with gateway(omni_server) as url, connect(url) as call:
        (process,) = set(psutil.Process().children()) - before
        call.add(user("Hello"))
        talker = {"max_tokens": 150, "ignore_eos": True}
        call.connection.response.create(
            response={"max_output_tokens": 8, "sampling_parameters": {"stages": {"talker": talker}}}
        )
        call.until("response.output_audio.delta")
        process.terminate()
        response = call.until("response.done").response
        assert len(call.audio(response)) == 2 * (150 * 1920 - 555)


def test_a_file_of_speech_says_that_it_was_cut_short(omni_web):
    reply = openai_at(omni_web).audio.speech.with_raw_response.create(
        model="omni",
        voice="alloy",
        input="Hello",
        response_format="wav",
        extra_body={"stages": {"talker": {"max_tokens": 2, "ignore_eos": True}}},
    )
    assert reply.headers["x-finish-reason"] == "length"
