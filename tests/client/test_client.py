import json
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests import servers
from tests.client.relay import ABORT
from triton_omni_client import (
    AudioEvent,
    DeadlineExceededError,
    DoneEvent,
    InvalidRequestError,
    OmniClient,
    TextEvent,
    TranscriptEvent,
    UnknownModelError,
    UnreachableError,
)

SHORT = {"max_tokens": 8, "ignore_eos": True, "seed": 1}
SPOKEN = {
    **SHORT,
    "modalities": ["text", "audio"],
    "stages": {"talker": {"max_tokens": 6, "ignore_eos": True}},
}


@pytest.fixture
def client(omni_server):
    with OmniClient(omni_server.url) as client:
        yield client


def text_of(events):
    return "".join(event.text for event in events if isinstance(event, TextEvent))


def test_a_text_reply_has_usage_and_no_audio(client):
    reply = client.generate("Hello", **SHORT)
    assert reply.text
    assert reply.request_id
    assert (reply.audio, reply.transcript, reply.finish_reason) == (None, None, "length")
    assert reply.usage.completion_tokens == 8
    assert list(reply.stages) == ["thinker"]


def test_streamed_events_join_to_the_whole_reply(client):
    reply = client.generate("Hello", **SPOKEN)
    events = list(client.stream("Hello", **SPOKEN))
    chunks = [event.audio.samples for event in events if isinstance(event, AudioEvent)]
    assert text_of(events) == reply.text
    np.testing.assert_allclose(np.concatenate(chunks), reply.audio.samples, atol=1e-4)
    assert reply.audio.duration == pytest.approx(reply.usage.audio_seconds, abs=1e-3)
    assert isinstance(events[-1], DoneEvent)
    assert events[-1].usage == reply.usage
    assert len({event.request_id for event in events}) == 1


def test_text_is_the_turn_after_the_messages(client):
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "你好 🙂"}]
    apart = client.generate("And?", messages=history, **SHORT)
    together = client.generate(messages=[*history, {"role": "user", "content": "And?"}], **SHORT)
    assert (apart.text, apart.usage) == (together.text, together.usage)
    assert client.generate("And?", messages=json.dumps(history).encode(), **SHORT).usage == apart.usage
    assert apart.usage.prompt_tokens > client.generate("And?", **SHORT).usage.prompt_tokens


def test_numpy_numbers_none_and_a_lone_modality_are_taken(client):
    reply = client.generate("Hello", modalities="text", max_tokens=np.int64(2), ignore_eos=True, seed=None)
    assert reply.usage.completion_tokens == 2


def test_describe_says_what_the_pipeline_gives(client):
    description = client.describe()
    assert {"text", "audio"} <= set(description.modalities)
    assert description.stages["talker"]["kind"] == "qwen3_omni.talker"
    assert description.sample_rate == client.generate("Hello", **SPOKEN).audio.sample_rate


def test_audio_is_sent_as_a_path_as_bytes_or_as_a_list(voice_server, tmp_path):
    file = tmp_path / "speech.wav"
    with OmniClient(voice_server.url) as client:
        client.generate(reply="The capital of France is Paris.", modalities=["audio"], seed=1).audio.save(
            file
        )
        options = {"modalities": ["text", "transcript"], "max_tokens": 1}
        heard = client.generate(audio=str(file), **options).transcript
        events = list(client.stream(audio=[file, file.read_bytes()], **options))
    assert "capital" in heard.lower()
    twice = " ".join(event.text for event in events if isinstance(event, TranscriptEvent))
    assert twice.lower().count("capital") == 2


def test_threads_share_one_connection_and_get_their_own_replies(relay):
    with OmniClient(relay.url) as client, ThreadPoolExecutor(8) as pool:

        def ask(seed):
            return text_of(client.stream("Hello", **{**SHORT, "seed": seed, "temperature": 1}))

        alone = [ask(seed) for seed in range(8)]
        assert list(pool.map(ask, range(8))) == alone
    assert len(set(alone)) > 1
    assert len(relay.sent) == 1


def test_break_aborts_even_while_a_variable_holds_the_stream(relay, endless):
    with OmniClient(relay.url) as client:
        events = client.stream("Hello", **endless)
        for _ in events:
            assert not relay.has_sent(ABORT)
            break
        assert relay.sees_an_abort()
        assert client.generate("Hello", **SHORT).text


def test_an_exception_in_the_loop_aborts(relay, endless):
    with OmniClient(relay.url) as client:
        events = client.stream("Hello", **endless)
        with pytest.raises(KeyError):
            for _ in events:
                raise KeyError
        assert relay.sees_an_abort()


def test_a_stream_that_is_dropped_unread_is_aborted(relay, endless):
    with OmniClient(relay.url) as client:
        events = client.stream("Hello", **endless)
        relay.wait_until(lambda: relay.has_sent(b"Hello"))
        del events
        assert relay.sees_an_abort()


def test_closing_a_stream_from_another_thread_ends_its_loop(client, endless):
    events = client.stream("Hello", **endless)
    for event in events:
        assert isinstance(event, TextEvent)
        threading.Thread(target=events.close).start()


def test_closing_the_client_fails_its_running_requests(client, endless):
    with pytest.raises(UnreachableError, match="closed"):
        for _ in client.stream("Hello", **endless):
            client.close()
    with pytest.raises(RuntimeError, match="closed"):
        client.describe()


def test_a_lost_connection_is_an_error_and_not_a_short_reply(relay, endless):
    with OmniClient(relay.url) as client, pytest.raises(UnreachableError):
        for _ in client.stream("Hello", **endless):
            relay.close()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"text": "Hello", "max_token": 3}, "max_tokens"),
        ({"text": "Hello", "modalities": ["smell"]}, "smell"),
        ({"text": "Hello", "temperature": float("nan")}, "sampling_parameters"),
        ({"text": "half a character: \ud83d"}, "text_input"),
        ({}, ""),
    ],
)
def test_a_bad_request_raises_the_servers_reason(client, arguments, named):
    for ask in (lambda: client.generate(**arguments), lambda: list(client.stream(**arguments))):
        with pytest.raises(InvalidRequestError) as raised:
            ask()
        assert named in raised.value.message
        assert str(raised.value) == f"400 invalid_request: {raised.value.message}"


def test_a_timeout_ends_the_request(client, endless):
    with pytest.raises(DeadlineExceededError):
        client.generate("Hello", timeout=0.05, **endless)


@pytest.mark.parametrize("name", ["nope", "thinker"])
def test_a_name_that_is_no_pipeline_is_refused(omni_server, name):
    with OmniClient(omni_server.url, model=name) as client, pytest.raises(UnknownModelError, match=name):
        client.generate("Hello")


def test_no_server_is_a_quick_error_that_names_the_address(dead_url):
    with OmniClient(dead_url) as client, pytest.raises(UnreachableError, match=dead_url) as raised:
        client.generate("Hello")
    assert "refused" in raised.value.message  # and not the timeout for connecting


def test_the_http_address_is_told_from_the_grpc_one(omni_server):
    host_and_port = omni_server.http_url.removeprefix("http://")
    for url in (host_and_port, f"http://{host_and_port}"):
        with pytest.raises(UnreachableError, match="gRPC port"), OmniClient(url) as client:
            client.describe()


def test_tls_and_headers_reach_a_proxy(start_relay, tmp_path):
    certificate, key = servers.certificate(tmp_path)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    context.load_cert_chain(certificate, key)
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])
    relay = start_relay(context)

    files = {"root_certificates": certificate, "private_key": key, "certificate_chain": str(certificate)}
    with OmniClient(relay.url, ssl=True, headers={"X-Tenant": "blue-team"}, **files) as client:
        assert client.describe().name == "omni"
    assert b"blue-team" in relay.sent[0]
    with OmniClient(relay.url, ssl=True) as distrustful, pytest.raises(UnreachableError):
        distrustful.describe()


def test_certificates_without_ssl_are_refused(dead_url):
    with pytest.raises(ValueError, match="ssl=True"):
        OmniClient(dead_url, root_certificates="ca.pem")


def test_the_sdk_and_its_commands_load_no_torch():
    modules = "triton_omni_client, triton_omni.cli.chat, triton_omni.cli.bench"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; sys.exit('torch' in sys.modules)"], check=True
    )
