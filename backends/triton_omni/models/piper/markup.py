"""What a reader's eye passes over in a chat model's word: Markdown, emoji and invisible characters."""

import re
import unicodedata

# Arrows, shapes, variation selectors, and the emoji that Unicode files under letters or punctuation.
_PICTURES = re.compile(
    "[\u2190-\u21ff\u25a0-\u25ff\u2900-\u297f\u2139\u203c\u2049\u3030\u303d•\ufe00-\ufe0f]"
)
_UNSPOKEN_CATEGORIES = frozenset({"So", "Sk", "Me", "Cc", "Cf", "Cn", "Co", "Cs"})
_KEPT = "°^`\u200c"  # the last is part of Persian spelling

_LINE_MARK = re.compile(r"[-+*>#]+|(?:```|~~~).*")
_LIST_NUMBER = re.compile(r"(\d{1,3})[.)]")
_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\]\((?:[^()]|\([^()]*\))*\)?", ""),  # a link's target
        (r"^!\[|\[\^\w+\]|</?[a-z]+/?>", " "),  # a picture's mark, a footnote, an HTML tag
        (r"https?://(?:www\.)?([\w.-]*\w)(?:[/?#:]\S*[\w/=]|/)?", r"\1"),
        (r"^[:;]-?[()DP]$|^[-=:|]{3,}$", ""),  # a smiley, a rule
        (r"(?<=\d)\*(?=\d)|^\*$", " × "),
        (r"[*`]|~~", ""),
        # Without brackets, `[[ ]]` cannot reach Piper, which would take it for phonemes.
        (r"[\[\]{}\\_]", " "),
        (r"^(?:-{1,2}|[–—|])$|--|—|\|", ", "),
        (r"\.{2,}|…", ", "),
    ]
]


def plain(word: str, starts_line: bool) -> str:
    """What is left to read of a word, which may be nothing."""
    word = "".join(char if _is_spoken(char) else " " for char in _PICTURES.sub(" ", word)).strip()
    if starts_line and _LINE_MARK.fullmatch(word):
        return ""
    for pattern, replacement in _RULES:
        word = pattern.sub(replacement, word)
    if starts_line and (number := _LIST_NUMBER.fullmatch(word)):
        return f"{number[1]},"
    return re.sub(r" (?=[,.;:!?]+(?: |$))", "", " ".join(word.split()))


def _is_spoken(char: str) -> bool:
    return char in _KEPT or unicodedata.category(char) not in _UNSPOKEN_CATEGORIES
