"""Cuts a reply into the pieces that are spoken, while it is being written.

Every decision follows from the text so far, so the pieces do not depend on how it arrived.
"""

import re
from collections import deque
from dataclasses import dataclass
from enum import Enum, auto

from triton_omni.models.piper.english import ABBREVIATIONS, FUNCTION_WORDS
from triton_omni.models.piper.markup import plain

FIRST_WORDS = 8
MOST_WORDS = 40
_SENTENCE_WORDS = 24  # a sentence longer than this is cut at a clause, however late in the reply
_LEEWAY = 3  # words by which a cut may move to find the end of a phrase
_MOST_CHARS = 300

# A word ends at a space. After mere letters a mark ends it too, which saves waiting for one more token.
_WORD = re.compile(
    r"(\s*)([^\W\d_]{1,40}[,;!?]|[^\s。！？，；：]{0,199}[。！？，；：]|\S{1,200}(?=\s)|\S{200}(?=\S))"
)
_CLOSERS = "\"'”’»)"
_OPENERS = "\"'“‘«("
_INITIAL = re.compile(r"[A-HJ-Z]\.|St\.|(?:[A-Z]\.){2,}")
_MAYBE_LAST = re.compile(r"(?:etc|Jr|Sr|Inc|Ltd|Co|[\d:]*[ap]\.m|Ph\.D)\.")


class Ending(Enum):
    PHRASE = auto()
    CLAUSE = auto()
    SENTENCE = auto()


@dataclass(frozen=True)
class Piece:
    text: str
    ending: Ending


class Cutter:
    def __init__(self) -> None:
        self.pieces: deque[Piece] = deque()
        self._unread = ""
        self._starts_line = True
        self._words: list[str] = []
        self._words_cut = 0

    def feed(self, text: str) -> None:
        text = self._unread + text
        position = 0
        while match := _WORD.match(text, position):
            self._space(match[1])
            self._word(match[2])
            position = match.end()
        self._unread = text[position:].lstrip()
        self._space(text[position : len(text) - len(self._unread)])

    def end(self) -> None:
        self.feed("\n")

    def _space(self, space: str) -> None:
        if "\n" in space:
            self._cut(Ending.SENTENCE)
            self._starts_line = True

    def _word(self, written: str) -> None:
        word = plain(written, self._starts_line)
        if not word:
            return
        is_list_number = self._starts_line and word[:-1].isdigit() and not written.endswith(",")
        self._starts_line = False
        if not word.strip(f",.;:!? {_CLOSERS}"):
            if not self._words:
                return
            self._words[-1] += word
        else:
            if self._words and (ending := self._ending_before(word)):
                self._cut(ending)
            self._words.append(word)
        if not is_list_number and (ending := self._ending()):
            self._cut(ending)

    def _ending(self) -> Ending | None:
        """How the piece ends with its last word, if that can be known without the next."""
        word, count = self._words[-1].rstrip(_CLOSERS).lstrip(_OPENERS), len(self._words)
        is_short_form = bool(
            word in ABBREVIATIONS or word == "No." or _INITIAL.fullmatch(word) or _MAYBE_LAST.fullmatch(word)
        )
        if word.endswith(tuple(".!?。！？؟।")) and not is_short_form:
            return Ending.SENTENCE
        if word.endswith(tuple(",;:，；：،")) and count >= min(self._words_cut, _SENTENCE_WORDS):
            return Ending.CLAUSE
        if count >= self._enough() and not is_short_form and not _leans_forward(word):
            return Ending.PHRASE
        if count >= self._enough() + _LEEWAY or sum(map(len, self._words)) >= _MOST_CHARS:
            return Ending.PHRASE
        return None

    def _ending_before(self, word: str) -> Ending | None:
        last = self._words[-1].rstrip(_CLOSERS).lstrip(_OPENERS)
        if (last == "No." and not word[0].isdigit()) or (_MAYBE_LAST.fullmatch(last) and word[0].isupper()):
            return Ending.SENTENCE
        starts_phrase = FUNCTION_WORDS.fullmatch(word) and last.isalpha() and not _leans_forward(last)
        return Ending.PHRASE if starts_phrase and len(self._words) >= self._enough() - _LEEWAY else None

    def _enough(self) -> int:
        # Playing what is already cut buys the time in which a longer piece is written.
        return min(FIRST_WORDS + 2 * self._words_cut, MOST_WORDS)

    def _cut(self, ending: Ending) -> None:
        text = " ".join(self._words)
        if any(char.isalnum() for char in text):
            self.pieces.append(Piece(text, ending))
            self._words_cut += len(self._words)
        self._words = []


def _leans_forward(word: str) -> bool:
    """A number does too, on its unit: "3:45 pm", "$2 million"."""
    return not word[-1:].isalpha() or bool(FUNCTION_WORDS.fullmatch(word))
