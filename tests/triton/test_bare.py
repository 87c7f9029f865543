"""A built repository on a `tritonserver` that `serve` has no part in."""

import pytest
from tritonclient.grpc import InferenceServerClient

from tests import media
from tests.servers import bare, eventually, stubs
from triton_omni_client import OmniClient, StageUnavailableError, TooLargeError

SHORT = {"modalities": ["text", "audio"], "max_tokens": 8, "stages": {"talker": {"max_tokens": 20}}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    (folder / "desk.yaml").write_text(
        "name: desk\nmodel: a/b\nsystem_prompt: Be brief.\n"
        "limits: {max_audio_seconds: 2, max_media_bytes: 200000}\nstages:\n"
        "  ears: {kind: whisper.listener}\n"
        "  brain: {kind: chat.thinker, from: ears, defaults: {max_tokens: 9, ignore_eos: true}}\n"
        "  mouth: {kind: piper.talker, from: brain}\n"
    )
    pipelines = ["qwen3-omni", "--tiny", "--set=code2wav.replicas=2"], [folder / "desk.yaml", "--tiny"]
    with bare(folder, *pipelines) as server:
        yield server


def test_it_serves_what_build_wrote_after_the_folder_has_moved(server):
    with OmniClient(server.url) as client:
        reply = client.generate("Hi", **SHORT)
    assert reply.text
    assert reply.audio.duration > 0


def test_a_named_pipeline_beside_it_has_its_own_defaults_and_system_prompt(server):
    with OmniClient(server.url, model="desk") as client:
        reply = client.generate("Hi", modalities=["text", "audio"])
        same = client.generate("Hi", messages=[{"role": "system", "content": "Be brief."}])
        other = client.generate("Hi", messages=[{"role": "system", "content": ""}], max_tokens=2)
    assert (reply.usage.completion_tokens, other.usage.completion_tokens) == (9, 2)
    assert reply.usage.prompt_tokens == same.usage.prompt_tokens > other.usage.prompt_tokens
    assert reply.audio.duration > 0


@pytest.mark.parametrize(("seconds", "cause"), [(3, "the limit is 2 seconds"), (7, "the limit is 200000")])
def test_its_limits_are_its_own(server, seconds, cause):
    with OmniClient(server.url, model="desk") as client, pytest.raises(TooLargeError, match=cause):
        client.generate(audio=media.wav(media.noise(seconds)))


def test_a_second_request_goes_to_the_idle_replica(server):
    def calls(model):
        return triton.get_inference_statistics(model).model_stats[0].execution_count

    endless = {
        "modalities": ["audio"],
        "max_tokens": 8,
        "stages": {"talker": {"max_tokens": 8000, "ignore_eos": True}},
    }
    with OmniClient(server.url) as client, InferenceServerClient(server.url) as triton:
        before = calls("code2wav_1")
        for _ in client.stream("Hi", **endless):
            assert client.generate("Hi", **SHORT).audio.duration > 0
            break
        eventually(lambda: calls("code2wav_1") > before)


def test_a_stage_that_dies_fails_its_requests_and_no_others(server):
    with OmniClient(server.url, model="desk") as client:
        with pytest.raises(StageUnavailableError, match="mouth"):
            for count, _ in enumerate(client.stream("Hi", modalities=["text", "audio"], max_tokens=2000)):
                if not count:
                    stubs(server)["desk_mouth"].kill()
        assert client.generate("Hi").usage.completion_tokens == 9
