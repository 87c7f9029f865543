"""Replies of a model whose tags are tokens, and whose template always opens a thought."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.jobs import Driven
from triton_omni.models.chat import thinker
from triton_omni.models.chat.tiny import write_chat_model
from triton_omni.protocol.kinds import StageConfig
from triton_omni.protocol.messages import Reasoning

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_chat_model(folder := tmp_path_factory.mktemp("thinking"), vocab_size=1100)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(TAGS)
    tokenizer.chat_template += "<think>\n"
    tokenizer.save_pretrained(folder)
    with torch.inference_mode():
        return thinker.load(StageConfig(str(folder))), tokenizer


def test_its_own_reply_starts_as_reasoning_and_a_dictated_one_does_not(model):
    own = Driven(model[0], "Hi", ("text", "reply.embed"), max_tokens=6).run()
    assert (own.text, len(own.rows("reply.embed")), bool(own.made(Reasoning))) == ("", 0, True)
    assert Driven(model[0], "Hi", reply="One.\n\nTwo.", stop="\n\n").run().text == "One.\n\nTwo."


def test_the_word_after_a_thought_is_spoken_with_its_space(model):
    def spoken(text):
        return Driven(model[0], "Hi", ("reply.embed",), reply=text).run().rows("reply.embed")

    assert torch.equal(spoken("<think>Hm.</think> hello"), spoken(" hello"))


def test_tags_that_a_user_typed_stay_text(model):
    stage, tokenizer = model
    ids = Driven(stage, "".join(TAGS), ("prompt.ids",), max_tokens=1).run().rows("prompt.ids").tolist()
    assert "".join(TAGS) in tokenizer.decode(ids)
    assert [token for token in tokenizer.convert_ids_to_tokens(ids) if token in TAGS] == ["<think>"]
