import random
from itertools import pairwise

import pytest

from triton_omni.models.piper.cutter import MOST_WORDS, Cutter, Ending
from triton_omni.models.piper.english import spell_out


def cut(*deltas, end=True):
    cutter = Cutter()
    for delta in deltas:
        cutter.feed(delta)
    if end:
        cutter.end()
    return list(cutter.pieces)


def texts(*deltas, end=True):
    return [piece.text for piece in cut(*deltas, end=end)]


@pytest.mark.parametrize(
    ("written", "first"),
    [
        ("Sure,", "Sure,"),
        ("Yes. ", "Yes."),
        ("No. It ", "No."),
        ('He said "stop." ', 'He said "stop."'),
        ("## Tea\n", "Tea"),
        ("The Eiffel Tower was built in ", "The Eiffel Tower was built"),
        (
            "Green plants turn bright sunlight straight into sugar ",
            "Green plants turn bright sunlight straight",
        ),
        (
            "Seven small grey mice ran quickly past two sleeping cats ",
            "Seven small grey mice ran quickly past two",
        ),
        ("你好，", "你好，"),
    ],
)
def test_the_first_piece_does_not_wait_for_the_sentence(written, first):
    assert texts(written, end=False)[0] == first


@pytest.mark.parametrize(
    "written",
    [
        "Ask Dr. Lee ",
        "It is $1,",
        "It is $1,200.",
        "At 3:",
        "Use v2.",
        "By J. K. Rowling ",
        "1. Boil ",
        "No. 5 ",
    ],
)
def test_a_mark_inside_a_number_or_name_is_no_break(written):
    assert texts(written, end=False) == []


def test_pieces_grow_to_whole_sentences():
    sentence = "When it rains, the river rises, and the boats stay home."
    pieces = cut(f"{sentence} " * 4)
    assert pieces[0].text == "When it rains,"
    assert [(piece.text, piece.ending) for piece in pieces[-2:]] == [(sentence, Ending.SENTENCE)] * 2


@pytest.mark.parametrize("endless", ["word ", "the ", "x", "7", "好", "12 "])
def test_pieces_are_bounded(endless):
    pieces = texts(endless * 3000)
    assert "".join(pieces).replace(" ", "") == endless.strip() * 3000
    assert all(len(piece) < 600 and len(piece.split()) <= MOST_WORDS + 3 for piece in pieces)


def test_pieces_do_not_depend_on_the_deltas():
    parts = [
        *[
            "the",
            "river",
            "and",
            "Boats",
            "Dr.",
            "No.",
            "etc.",
            "J.",
            "3:45",
            "pm",
            "$1,200.50",
            "v2.1",
            "1.",
        ],
        *["**", "`", "#", "-", "[a b](http://c.d/e)", "🙂", "好", "。", ",", ".", "!", '"', "—", "x" * 130],
        *[" "] * 16,
        *["\n", "\r\n", "\t"],
    ]
    dice = random.Random(0)
    for _ in range(300):
        text = "".join(dice.choices(parts, k=dice.randrange(1, 120)))
        edges = sorted(dice.choices(range(len(text)), k=dice.randrange(40)))
        deltas = [text[start:end] for start, end in pairwise([0, *edges, len(text)])]
        assert cut(*deltas) == cut(*text) == cut(text), text


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (
            "**Bold**, a list, 🙂, 3:45 pm, $1,200.50, Dr. Lee, v2.1",
            "Bold, a list, 3 45 pm, 1,200 dollars and 50 cents, Doctor Lee, version 2.1",
        ),
        ("# Tea\n\n- hot\n* _sweet_\n> quoted\n---\n2. Pour", "Tea hot sweet quoted 2, Pour"),
        ("See [the docs](https://a.org/x_(y)) or https://www.b.org/c?d=1.", "See the docs or b.org."),
        ("Run `ls`:\n```python\nx = 5 * 3\n```", "Run ls: x = 5 × 3"),
        ("| a | b |\n|---|---|\n| 1 | 2 |", "a, b, 1, 2,"),
        ("Hi👋🏽there 👨‍👩‍👧 ❤️ 🇫🇷 ✓ :) ok\0", "Hi there ok"),
        ("Say [[ h@loU ]]", "Say h@loU"),
        (
            "$1, £0.05, €2 million, $3.00, $5k",
            "1 dollar, 5 pence, 2 million euros, 3 dollars, 5 thousand dollars",
        ),
        ("3:00 pm, 9:05, 10:00, 14:30", "3 pm, 9 oh 5, 10 o'clock, 14 30"),
        ("1969, 1905, 2005, the 1990s, $1999", "19 69, 19 oh 5, 2005, the 19 nineties, 1999 dollars"),
        ("3-5 km, 1 1/2 tsp, 20°C", "3 to 5 kilometers, 1 and one half teaspoons, 20 degrees Celsius"),
        ("Well... no—yes", "Well, no, yes"),
    ],
)
def test_text_is_read_as_a_person_would(written, read):
    assert " ".join(map(spell_out, texts(written))) == read
