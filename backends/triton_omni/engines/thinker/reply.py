"""A reply as it grows, and how much of it is safe to pass on."""

import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Sequence


class ReplyText:
    """Holds back half a character, and whatever might begin a stop string."""

    def __init__(self, decode: Callable[[list[int]], str], stops: Sequence[str], min_tokens: int) -> None:
        self._decode, self._stops, self._min_tokens = decode, stops, min_tokens
        self.tokens: list[int] = []
        self.stopped = False
        self.speakable = False  # something other than space and emoji has been released
        self._held = ""
        self._released = 0  # characters
        self._ends: list[int] = []  # for each decoded token, the length of the text with it
        self._context = 0  # where decoding starts, since a token's spacing can depend on the one before

    @property
    def released_tokens(self) -> int:
        """How many tokens lie wholly in the released text."""
        return bisect_right(self._ends, self._released)

    def extend(self, tokens: list[int], last: bool) -> str:
        """The text that these tokens release."""
        self.tokens += tokens
        known = len(self._ends)
        before = self._decode(self.tokens[self._context : known])
        new = self._decode(self.tokens[self._context :])[len(before) :]
        if last or not new.endswith("\ufffd"):
            self._held += new
            self._ends += [self._released + len(self._held)] * (len(self.tokens) - known)
            if new:
                self._context = known

        stops = self._stops if len(self.tokens) >= self._min_tokens else ()
        if found := [at for stop in stops if (at := self._held.find(stop)) >= 0]:
            self.stopped, safe = True, min(found)
        else:
            safe = len(self._held) if last else self._first_possible_stop()
        text, self._held = self._held[:safe], self._held[safe:]
        self._released += safe
        self.speakable = self.speakable or any(map(_has_a_sound, text))
        return text

    def _first_possible_stop(self) -> int:
        held = self._held
        starts = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
        return next(starts, len(held))


def _has_a_sound(character: str) -> bool:
    # Emoji are symbols, with modifiers, variation marks and joiners.
    silent = character.isspace() or unicodedata.category(character) in ("So", "Sk", "Mn", "Me", "Cf")
    return not silent or character == "\ufffd"
