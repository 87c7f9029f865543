"""The words of spoken replies, which a later request may name by their id alone."""

import secrets
from typing import Any

from triton_omni.gateway.errors import ApiError

KEPT_SECONDS = 3600  # what `expires_at` says; in fact a reply stays until its room is needed
_MAX_CHARACTERS = 2**24
_OVERHEAD = 200  # of an entry


def new_id() -> str:
    return f"audio_{secrets.token_hex(16)}"


class Spoken:
    def __init__(self) -> None:
        self._words: dict[str, str] = {}
        self._size = 0

    def keep(self, audio_id: str, words: str) -> None:
        self._words[audio_id] = words
        self._size += len(words) + _OVERHEAD
        while self._size > _MAX_CHARACTERS:
            self._size -= len(self._words.pop(next(iter(self._words)))) + _OVERHEAD

    def recalled(self, message: dict[str, Any]) -> dict[str, Any]:
        """The message with its speech as text."""
        if not isinstance(audio := message.get("audio"), dict):
            return message
        words = message.get("content") or audio.get("transcript", self._words.get(str(audio.get("id"))))
        if words is None:
            problem = "a message's audio.id is unknown or has expired; send its transcript as content"
            raise ApiError(400, problem, "messages", "invalid_value")
        return {key: value for key, value in message.items() if key != "audio"} | {"content": words}
