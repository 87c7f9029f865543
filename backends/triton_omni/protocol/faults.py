"""Keeping a thread that serves many requests alive through a fault."""

from collections.abc import Iterator
from contextlib import contextmanager

from triton_omni.protocol.errors import as_request_error


@contextmanager
def logged() -> Iterator[None]:
    """Log a fault in this block, without its text, and go on after the block."""
    try:
        yield
    except Exception as error:
        as_request_error(error)
