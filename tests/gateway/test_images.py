import base64
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tests.drawing import SMALL, distance, file_of, photo
from tests.gateway.web import refusal
from triton_omni_client import OmniClient


def draw(api, n=1, seed=5, **options):
    extras = {"seed": seed, "num_inference_steps": 4} | options.pop("extra_body", {})
    return api.images.generate(**{"prompt": "A cat.", "size": "64x48"} | options, n=n, extra_body=extras)


def files(response):
    return [base64.b64decode(each.b64_json) for each in response.data]


@pytest.fixture(scope="module")
def expected(drawing_server):
    with OmniClient(drawing_server.url, model="qwen_image") as client:
        return client.generate("A cat.", modalities=["image"], seed=5, stages={"diffusion": SMALL}).image


def test_n_pictures_differ_and_each_follows_from_the_seed(drawing_api, expected):
    response = draw(drawing_api, n=2, model="qwen_image", response_format="b64_json")
    first, second = files(response)
    assert distance(first, expected) <= 1 < distance(first, second)
    assert distance(second, *files(draw(drawing_api, seed=6))) <= 1
    assert (response.size, response.triton_omni["stages"].keys()) == ("64x48", {"thinker", "diffusion"})


@pytest.mark.parametrize("name", ["jpeg", "webp"])
def test_a_picture_is_in_the_format_asked_for(drawing_api, name):
    good, poor = (files(draw(drawing_api, output_format=name, output_compression=q))[0] for q in (100, 10))
    picture = Image.open(io.BytesIO(good))
    assert (picture.format, picture.size) == (name.upper(), (64, 48))
    assert len(poor) < len(good)


def test_partial_images_come_before_the_picture(drawing_api, expected):
    *partial, completed = draw(drawing_api, stream=True, partial_images=2)
    assert [(each.type, each.partial_image_index) for each in partial] == [
        ("image_generation.partial_image", index) for index in range(2)
    ]
    assert completed.type == "image_generation.completed"
    first, last = (base64.b64decode(each.b64_json) for each in (partial[0], completed))
    assert distance(last, expected) <= 1 < distance(first, expected)


def test_partial_images_are_spread_over_the_models_own_steps(drawing_api):
    *partial, _ = drawing_api.images.generate(prompt="A cat.", size="16x16", stream=True, partial_images=3)
    assert [each.triton_omni for each in partial] == [{"step": step, "steps": 50} for step in (13, 26, 39)]


def test_requests_at_once_with_different_adapters_get_what_they_get_alone(drawing_api):
    def drawn(loras):
        return files(draw(drawing_api, extra_body={"loras": loras}))[0]

    choices = [[], [{"name": "ink"}], [{"name": "oil", "scale": 0.8}]]
    alone = list(map(drawn, choices))
    with ThreadPoolExecutor(3) as pool:
        assert max(map(distance, pool.map(drawn, choices), alone)) <= 1
    assert min(distance(alone[one], alone[one - 1]) for one in range(3)) > 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"size": "500x333"}, "496"),
        ({"size": "4096x4096"}, "4,194,304"),
        ({"size": "large"}, "WIDTHxHEIGHT"),
        ({"quality": "high"}, "quality is not supported"),
        ({"background": "transparent"}, "background is not supported"),
        ({"response_format": "url"}, '"b64_json"'),
        ({"output_format": "svg"}, "png, jpeg, webp"),
        ({"prompt": " "}, "empty"),
        ({"n": 17}, "<= 16"),
    ],
)
def test_what_cannot_be_drawn_is_refused(drawing_api, options, said, stream):
    assert said in refusal(400, draw, drawing_api, stream=stream, **options).body["message"]


def test_a_pipeline_that_reads_pictures_only_to_chat_does_not_edit(drawing_api):
    error = refusal(400, drawing_api.images.edit, image=file_of(photo()), prompt="A dog.")
    assert "does not edit" in error.message
