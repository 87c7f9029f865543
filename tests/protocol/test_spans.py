import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_omni.protocol.errors import RequestError
from triton_omni.protocol.messages import Array, Span
from triton_omni.protocol.spans import SpanBuffer


def span(start, end, rows=None, final=False):
    values = np.arange(start, start + (end - start if rows is None else rows))
    return Span("job", "rows", start, end, Array("int64", values.shape, values.tobytes()), final)


def buffer():
    return SpanBuffer(lambda array: np.frombuffer(array.data, array.dtype))


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6), st.integers(0, 6)), max_size=20))
def test_rows_come_out_once_and_in_order_however_they_overlap(moves):
    held, taken = buffer(), []
    for back, length, take in moves:
        start = max(0, held.end - back)
        held.append(span(start, start + length))
        taken += held.take(min(held.end, held.start + take))
    taken += held.take(held.end)
    assert [row for piece in taken for row in piece] == list(range(held.end))


@pytest.mark.parametrize(
    ("spans", "cause"),
    [
        ([span(0, 2), span(3, 4)], "gap after row 2"),
        ([span(0, 2, rows=3)], "shape"),
        ([span(0, 2, final=True), span(2, 3)], "an end at row 2"),
        ([span(0, 3), span(0, 2, final=True)], "an end at row 3"),
    ],
)
def test_a_span_that_does_not_fit_fails_the_request(spans, cause):
    held = buffer()
    with pytest.raises(RequestError, match=f"500 internal: .*{cause}"):
        for each in spans:
            held.append(each)


def test_rows_that_were_taken_are_gone():
    held = buffer()
    held.append(span(0, 4))
    held.take(3)
    assert len(held) == 1
    with pytest.raises(IndexError):
        held.take(2)
