"""The Piper talker behind a thinker, as a client meets it."""

import numpy as np
import pytest

from triton_omni_client import InvalidRequestError, OmniClient


@pytest.fixture(scope="module")
def read_aloud(voice_server):
    with OmniClient(voice_server.url) as client:
        yield lambda text: client.generate(reply=text, modalities=["audio"], seed=0)


def test_a_script_that_the_voice_lacks_is_a_400(read_aloud):
    with pytest.raises(InvalidRequestError, match="this voice cannot read Cyrillic script"):
        read_aloud("Привет, как дела?")


def test_a_tag_is_spoken_with_all_that_follows_it(read_aloud):
    tagged = read_aloud("The <think> tag opens a thought. More follows.")
    plain = read_aloud("The think tag opens a thought. More follows.")
    np.testing.assert_array_equal(tagged.audio.samples, plain.audio.samples)
