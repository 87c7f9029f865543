"""A job's turns, files and tools in the form that chat templates read."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from triton_omni.protocol.errors import invalid
from triton_omni.protocol.messages import Heard, Media, Start, Turn
from triton_omni.protocol.params import NamedTool, ThinkerParams

_TRANSCRIBE = "Transcribe the audio into text."


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    media: Sequence[Media] = ()  # in the order of their parts
    variables: dict[str, Any] = field(default_factory=dict)
    tools: list[Any] | None = None
    opening: str = ""  # the reply starts with this
    dictated: bool = False  # the opening is the whole reply
    forced_call: bool = False  # the opening's tags are tags

    @property
    def size(self) -> int:
        return len(str((self.messages, self.variables, self.tools, self.opening)))


def conversation_of(start: Start, params: ThinkerParams, heard: Sequence[Heard] = ()) -> Conversation:
    files: list[Media | Heard] = [*heard, *start.media]
    files.sort(key=lambda each: (each.turn, each.at))
    messages = [
        _message(turn, [each for each in files if each.turn == number])
        for number, turn in enumerate(start.turns, -len(start.turns))
    ]
    if heard and not start.draft and not messages[-1]["content"] and messages[-1]["role"] == "user":
        raise invalid("no speech was heard in the audio")
    tools = json.loads(start.tools) if start.tools else None
    opening = _forced_call(params.tool_choice, tools or [])
    return Conversation(
        messages,
        [each for each in files if isinstance(each, Media)],
        params.chat_template_kwargs or {},
        None if params.tool_choice == "none" else tools,
        opening if params.reply is None else params.reply,
        dictated=params.reply is not None,
        forced_call=bool(opening),
    )


def dictation_of(start: Start) -> Conversation:
    """Asks for the words in the last turn's recordings."""
    media = [each for each in start.media if each.modality == "audio" and each.turn == -1]
    content = [*({"type": "audio"} for _ in media), {"type": "text", "text": _TRANSCRIBE}]
    return Conversation([{"role": "user", "content": content}], media)


def _message(turn: Turn, files: Sequence[Media | Heard]) -> dict[str, Any]:
    pieces: list[str | Media] = []
    taken = 0
    for number, file in enumerate(files, 1):
        pieces.append(turn.text[taken : file.at])
        taken = file.at
        if isinstance(file, Media):
            pieces.append(file)
        elif words := file.text.strip():
            last = number == len(files) and taken == len(turn.text)
            pieces.append(words if last else f"{words}\n")
    pieces.append(turn.text[taken:])
    message: dict[str, Any] = {"role": turn.role}
    if any(isinstance(piece, Media) for piece in pieces):
        message["content"] = [
            {"type": piece.modality} if isinstance(piece, Media) else {"type": "text", "text": piece}
            for piece in pieces
            if piece
        ]
    else:
        message["content"] = "".join(map(str, pieces))
    if turn.calls:
        message["tool_calls"] = [
            {
                "type": "function",
                "id": c.id,
                "function": {"name": c.name, "arguments": json.loads(c.arguments)},
            }
            for c in turn.calls
        ]
    return message | ({"tool_call_id": turn.call_id} if turn.call_id else {})


def _forced_call(choice: str | NamedTool, tools: list[Any]) -> str:
    """A call is forced by writing its start. What the model then writes is not constrained."""
    if choice in ("auto", "none"):
        return ""
    names = [tool["function"]["name"] for tool in tools]
    if isinstance(choice, NamedTool):
        names = [name for name in names if name == choice.function.name]
    if not names:
        raise invalid("tool_choice asks for a tool that is not among `tools`")
    if len(names) > 1:
        return '<tool_call>\n{"name": "'
    return f'<tool_call>\n{{"name": {json.dumps(names[0])}, "arguments":'
