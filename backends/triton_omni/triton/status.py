"""What models write in Triton's output, as lines of JSON: how their loading went, and each request."""

import json
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

from triton_omni.protocol.errors import SetupError

_MARK = "triton-omni status: "
REQUEST_MARK = "triton-omni request: "


class ModelStatus(NamedTuple):
    model: str
    state: Literal["ready", "failed"]
    cause: str = ""


def report(model: str, state: Literal["ready", "failed"], cause: str = "") -> None:
    # One write, so that it is not cut by another process's output.
    os.write(1, f"{_MARK}{json.dumps([model, state, cause[:1000]])}\n".encode())


def log_request(line: str) -> None:
    with suppress(OSError):
        os.write(1, f"{REQUEST_MARK}{line}\n".encode())


def read_status(line: str) -> ModelStatus | None:
    _, found, status = line.partition(_MARK)
    return ModelStatus(*json.loads(status)) if found else None


@contextmanager
def reporting_failure(model: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        report(model, "failed", str(error))
        raise
    except Exception as error:
        traceback.print_exc()
        report(model, "failed", f"{type(error).__name__}: {' '.join(str(error).split())}")
        raise
