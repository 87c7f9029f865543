"""A conversation as token ids, through the checkpoint's own chat template."""

import inspect
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from triton_omni.protocol.errors import SetupError, invalid


class ChatTokenizer:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        if (processors := folder / "chat_template.json").is_file():
            self._tokenizer.chat_template = json.loads(processors.read_bytes())["chat_template"]
        if not self._tokenizer.chat_template:
            raise SetupError("the model has no chat template; use its instruction-tuned version")
        self.eos: int | None = self._tokenizer.eos_token_id
        added = self._tokenizer.added_tokens_decoder
        self._special = {token.content: number for number, token in added.items() if token.special}
        names = sorted(self._special, key=len, reverse=True)
        self._find_special = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
        # With these a request could bring a template of its own, or change what is returned.
        self._reserved = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages"}
        self._reserved |= set(self._tokenizer.special_tokens_map)

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        tools: list[Any] | None = None,
    ) -> list[int]:
        """Only the template makes special tokens. One that a user typed is spelled out as text."""
        if reserved := self._reserved & variables.keys():
            raise invalid(f"chat_template_kwargs cannot set {', '.join(sorted(reserved))}")
        if self._find_special.search(json.dumps(variables, ensure_ascii=False)):
            raise invalid("chat_template_kwargs cannot hold special tokens")
        seam = secrets.token_hex(16)
        uses_tools = tools or any(each["role"] == "tool" or "tool_calls" in each for each in messages)
        if uses_tools and "<tool_call>" not in str(self._tokenizer.chat_template):
            raise invalid("this model's chat template has no <tool_call>, so it takes no tools")
        messages, tools = self._split_special([messages, tools or None], seam)
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tools, add_generation_prompt=True, tokenize=False, **variables
            )
        except Exception as error:
            raise invalid(f"the model's chat template refuses this conversation: {error}") from error
        return self._ids(text, seam)

    def encode_in(self, template: str, text: str) -> list[int]:
        """The same, for a fixed template with `{}` for the text."""
        seam = secrets.token_hex(16)
        return self._ids(template.format(self._split_special(text, seam)), seam)

    def _split_special(self, value: Any, seam: str) -> Any:
        match value:
            case str():
                return self._find_special.sub(lambda special: special[0][0] + seam + special[0][1:], value)
            case list() | tuple():
                return [self._split_special(item, seam) for item in value]
            case dict():
                return dict(self._split_special(list(value.items()), seam))
        return value

    def _ids(self, text: str, seam: str) -> list[int]:
        if seam not in text:
            return self._tokenizer.encode(text, add_special_tokens=False)
        ids = []
        for index, part in enumerate(self._find_special.split(text)):
            if index % 2:
                ids.append(self._special[part])
            else:
                plain = part.replace(seam, "")
                ids += self._tokenizer.encode(plain, add_special_tokens=False, split_special_tokens=True)
        return ids

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=True)
