"""Rewrites the English that espeak misreads. It already reads plain numbers, ordinals and signs well."""

import re
from collections.abc import Callable

# A full stop after one of these does not end the sentence.
ABBREVIATIONS = {
    "Dr.": "Doctor",
    "Mr.": "Mister",
    "Mrs.": "Missus",
    "Ms.": "Miz",
    "Prof.": "Professor",
    "Mt.": "Mount",
    "Gen.": "General",
    "Sen.": "Senator",
    "Gov.": "Governor",
    "Rev.": "Reverend",
    "Capt.": "Captain",
    "Lt.": "Lieutenant",
    "Sgt.": "Sergeant",
    "Fig.": "Figure",
    "Jan.": "January",
    "Feb.": "February",
    "Aug.": "August",
    "Sept.": "September",
    "Oct.": "October",
    "Nov.": "November",
    "Dec.": "December",
    "e.g.": "for example",
    "i.e.": "that is",
    "vs.": "versus",
    "approx.": "approximately",
}

# Words that lean on the next one: a phrase may end before them, but not after.
FUNCTION_WORDS = re.compile(
    "a|an|the|and|or|but|so|if|as|than|because|while|when|where|which|who|that|of|in|on|at|to|for|from|by|"
    "with|about|into|through|between|is|are|was|were|be|has|have|had|can|will|would|should|not|very|most|more|"
    "my|your|his|its|our|their|i|we|they|he|she",
    re.IGNORECASE,
)

_CURRENCIES = {
    "$": ("dollar", "cent", "cents"),
    "€": ("euro", "cent", "cents"),
    "£": ("pound", "penny", "pence"),
}
_SCALES = {"k": "thousand", "K": "thousand", "M": "million", "B": "billion"}
_UNITS = {
    "km": "kilometer",
    "cm": "centimeter",
    "mm": "millimeter",
    "kg": "kilogram",
    "mg": "milligram",
    "ml": "milliliter",
    "lb": "pound",
    "lbs": "pound",
    "oz": "ounce",
    "tsp": "teaspoon",
    "tbsp": "tablespoon",
    "ms": "millisecond",
    "MB": "megabyte",
    "GB": "gigabyte",
}
_FRACTIONS = {
    "1/2": "one half",
    "1/3": "one third",
    "2/3": "two thirds",
    "1/4": "one quarter",
    "3/4": "three quarters",
}
_SIGNS = {"<": "less than", ">": "greater than", "<=": "at most", ">=": "at least"}
_NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?"


def _count(number: str, unit: str) -> str:
    return f"{number} {unit}" if number == "1" else f"{number} {unit}s"


def _money(match: re.Match[str]) -> str:
    unit, cent, cents = _CURRENCIES[match[1]]
    if scale := match[3] or _SCALES.get(match[4]):
        return f"{match[2]} {scale} {unit}s"
    whole, _, fraction = match[2].partition(".")
    if len(fraction) != 2:
        return _count(match[2], unit)
    if fraction == "00":
        return _count(whole, unit)
    change = f"{int(fraction)} {cent if fraction == '01' else cents}"
    return change if whole == "0" else f"{_count(whole, unit)} and {change}"


def _time(match: re.Match[str]) -> str:
    hour, minutes, half = int(match[1]), match[2], match[3] or ""
    if minutes == "00":
        return f"{hour}{half}" if half else f"{hour} o'clock" if 1 <= hour <= 12 else f"{hour} hundred"
    return f"{hour} {minutes.replace('0', 'oh ') if minutes[0] == '0' else minutes} {half.strip()}".strip()


def _year(match: re.Match[str]) -> str:
    century, year, plural = match[1], match[2], match[3] or ""
    if plural and year[1] == "0" and year != "00":
        decades = ["tens", "twenties", "thirties", "forties", "fifties", "sixties", "seventies", "eighties"]
        return f"{century} {[*decades, 'nineties'][int(year[0]) - 1]}"
    if year[0] != "0":
        return f"{century} {year}"
    if century == "20":
        return match[0]
    return f"{century} hundred{plural}" if year == "00" else f"{century} oh {year[1]}"


_Replacement = str | Callable[[re.Match[str]], str]
_RULES: list[tuple[str, _Replacement]] = [
    # An English voice would say "Chinese letter" for each character that is not Latin or Greek.
    (r"(?:(?=\w)[\u0400-\u1dff\u2e80-\ufaff\ufb50-\U0010ffff])+", " "),
    (rf"\b(?:{'|'.join(map(re.escape, ABBREVIATIONS))})", lambda match: ABBREVIATIONS[match[0]]),
    (r"\bSt\.(?= [A-Z])", "Saint"),
    (r"\bSt\.", "Street"),
    (r"\bJr\b", "Junior"),
    (r"\bSr\b", "Senior"),
    (r"(?:\bNo\. |#)(?=\d)", "number "),
    (r"\bv(?=\d+\.\d)", "version "),
    (r"\bWar (II?)\b", lambda match: f"War {len(match[1])}"),
    (r"(?<![\w.,/-])(\d+)-(?=\d+(?![\d-]))|(?<=\d)–(?=\d)", r"\1 to "),
    (rf"([$€£])({_NUMBER})(?: (thousand|[mb]illion|trillion)\b|([kKMB])\b)?", _money),
    (r"(?<![\d:])([01]?\d|2[0-4]):([0-5]\d)(?!\d|:\d)( ?(?i:[ap]\.?m)\b)?", _time),
    (rf"({_NUMBER}) ?({'|'.join(_UNITS)})\b", lambda match: _count(match[1], _UNITS[match[2]])),
    (r"(?<![\w.,])(1[1-9]|20)(\d\d)(s)?\b(?![.,]\d|%| (?:dollar|euro|pound))", _year),
    (r"(?<=\d )(?=(?:1/[234]|2/3|3/4)(?![\d/]))", "and "),
    (r"(?<![\d/])(?:1/[234]|2/3|3/4)(?![\d/])", lambda match: _FRACTIONS[match[0]]),
    (r"° ?C\b", " degrees Celsius"),
    (r"° ?F\b", " degrees Fahrenheit"),
    (r"~ ?(?=\d)", "about "),
    (r"\^2\b|²", " squared"),
    (r"(?<=[\w)])\^(?=[\w(-])", " to the power of "),
    (r"(?<= )[<>]=?(?= )", lambda match: _SIGNS[match[0]]),
    (r"\bC#", "C sharp"),
    (r"(?<=[a-z]{2})/(?=[a-z]{2})", " "),
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _RULES]


def spell_out(text: str) -> str:
    for pattern, replacement in _COMPILED:
        text = pattern.sub(replacement, text)
    return text
