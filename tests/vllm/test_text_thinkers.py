"""A chat model and both caption thinkers, in one Triton. Z-Image's is split over two processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.drawing import distance
from tests.models.test_drawing import PROMPTS, SPAN_FAMILIES, Drawer
from tests.models.test_drawing import test_qwen_images_thinker_chats_beside_its_caption as chats_and_draws
from tests.servers import bare, eventually, operator, stubs
from triton_omni.pipeline.file import PRESETS
from triton_omni_client import OmniClient


@pytest.fixture(scope="module")
def server(tiny_drawers, tiny_chat, tmp_path_factory):
    folder, pipelines = tmp_path_factory.mktemp("text"), []
    for name, text, model, setting in [
        ("chat", "stages: {thinker: {kind: chat.thinker}}", tiny_chat, "max_batch_size=2"),
        ("qwen_image", PRESETS["qwen-image"].read_text(), tiny_drawers / "qwen_image", "max_batch_size=1"),
        (
            "z_image",
            PRESETS["z-image"].read_text(),
            tiny_drawers / "z_image",
            "engine_args.tensor_parallel_size=2",
        ),
    ]:
        (file := folder / f"{name}.yaml").write_text(f"name: {name}\n{text}")
        pipelines.append([file, f"--model={model}", "--set=thinker.engine=vllm", f"--set=thinker.{setting}"])
    with bare(folder, *pipelines) as server:
        ranks = [each for each in stubs(server)["z_image_thinker"].children() if "Worker" in each.name()]
        assert len(ranks) == 2
        yield server
    eventually(lambda: not any(each.is_running() and each.status() != "zombie" for each in ranks))


def test_a_chat_model_writes_what_transformers_writes_to_more_users_than_its_batch(server, tiny_chat):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(tiny_chat),
        AutoModelForCausalLM.from_pretrained(tiny_chat),
    )
    greedy = {"temperature": 0, "repetition_penalty": 1.3}
    with OmniClient(server.url, model="chat") as client, ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda text: client.generate(text, max_tokens=24, **greedy), PROMPTS))
    for text, reply in zip(PROMPTS, replies, strict=True):
        turn = [{"role": "user", "content": text}]
        inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=24, do_sample=False, repetition_penalty=1.3)
        expected = ids[0, inputs["input_ids"].shape[1] :]
        assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)
        assert reply.usage.completion_tokens == len(expected)


@pytest.mark.parametrize("family", SPAN_FAMILIES)
def test_the_picture_is_diffusers_own(server, tiny_drawers, family):
    with OmniClient(server.url, model=family) as client:
        drawer = Drawer(client, tiny_drawers, family)
        for prompt in PROMPTS[:2]:
            params = {"negative_prompt": "blurry", "guidance_scale": 2.5}
            assert distance(drawer.ours(prompt, **params).image, drawer.theirs(prompt, **params)) <= 1


def test_qwen_images_thinker_chats_beside_its_caption(server, tiny_drawers):
    chats_and_draws(server, tiny_drawers)


def test_its_caches_are_reset_under_a_request_and_it_sleeps_and_wakes(server):
    request = {"text": "word " * 40, "max_tokens": 40, "temperature": 0, "ignore_eos": True}
    with operator(server, model="chat") as client:
        before, text = client.generate(**request).text, ""
        for number, event in enumerate(client.stream(**request)):
            text += getattr(event, "text", "")
            if number == 1:
                assert not client.collective_rpc("reset_caches")[0].error
        for method, state in (("sleep", "asleep"), ("wake", "ready")):
            error = client.collective_rpc(method)[0].error
            assert error is None or "has not answered" in error.message  # as on a busy machine
            eventually(lambda state=state: client.status().stages["thinker"][0].state == state, seconds=180)
        assert client.generate(**request).text == text == before
