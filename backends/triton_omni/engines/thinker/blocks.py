"""Tells a reply's answer from its reasoning and its tool calls, however they are split into pieces."""

import json
from typing import Literal, NamedTuple

Kind = Literal["answer", "reasoning", "call", "broken"]

_OPENERS: dict[str, Kind] = {"<think>": "reasoning", "<tool_call>": "call"}
_CLOSERS = {"reasoning": "</think>", "call": "</tool_call>"}


class Piece(NamedTuple):
    kind: Kind  # a `call` is whole, and holds its JSON; a call that cannot be read is `broken`
    text: str
    start: int  # in the reply
    lead: int = 0  # white space that was dropped just before it


class Splitter:
    """A thought can only open a reply, and a call needs a tool. Anywhere else, their tags are text."""

    def __init__(self, *, thinks: bool, calls: bool, reasoning: bool = False) -> None:
        """`thinks` and `calls` say what the reply may hold; `reasoning`, that the prompt opened a thought."""
        self._may_think = thinks and not reasoning
        self._may_call = calls
        self.settled = 0  # characters whose kind is known
        self._kind: Kind = "reasoning" if reasoning else "answer"
        self._held, self._lead = "", 0
        self._after_marker = reasoning  # white space there is the marker's

    def feed(self, text: str, last: bool) -> list[Piece]:
        self._held += text
        pieces: list[Piece] = []
        while True:
            if self._after_marker:
                self._lead += len(self._take(len(self._held) - len(self._held.lstrip())))
                self._after_marker = not self._held
            markers = self._openers() if self._kind == "answer" else [_CLOSERS[self._kind]]
            at, marker = min(((self._held.find(m), m) for m in markers if m in self._held), default=(-1, ""))
            if not marker:
                if self._kind == "call" and not last:
                    return pieces
                at = len(self._held) if last else self._first_possible(markers)
            start, text = self.settled, self._take(at)
            if self._kind == "call":
                broken = Piece("broken", f"<tool_call>\n{text}{marker}", start)
                pieces.append(Piece("call", text, start) if read_call(text) else broken)
            elif text:
                pieces.append(Piece(self._kind, text, start, self._lead))
            if text or marker:
                self._lead = 0
            if not marker:
                return pieces
            self._take(len(marker))
            self._may_think = False
            self._kind, self._after_marker = _OPENERS.get(marker, "answer"), True

    def _openers(self) -> list[str]:
        """The tags that would end the answer here."""
        start = self._held.lstrip()[: len("<think>")]
        self._may_think = self._may_think and "<think>".startswith(start)
        return ["<think>"] * self._may_think + ["<tool_call>"] * self._may_call

    def _take(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        self.settled += count
        return text

    def _first_possible(self, markers: list[str]) -> int:
        at = self._held.rfind("<")
        return (
            at if at >= 0 and any(each.startswith(self._held[at:]) for each in markers) else len(self._held)
        )


def opens_a_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith("<think>")


def read_call(text: str) -> tuple[str, str] | None:
    """A call's name, and its arguments as JSON."""
    try:
        call = json.loads(text)
        arguments = call.get("arguments", {})
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(call["name"], str) and isinstance(arguments, dict):
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            (call["name"] + written).encode()  # JSON can spell half a character, which no message can carry
            return call["name"], written
    except (ValueError, AttributeError, KeyError, RecursionError):
        pass
    return None
