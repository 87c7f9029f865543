"""The Python client of triton-omni. Only the names in `__all__` are public."""

from triton_omni_client._async_client import AsyncEventStream, AsyncOmniClient
from triton_omni_client._audio import Audio
from triton_omni_client._client import EventStream, OmniClient
from triton_omni_client._errors import (
    DeadlineExceededError,
    ForbiddenError,
    InternalError,
    InvalidRequestError,
    OmniError,
    OverloadedError,
    StageUnavailableError,
    TooLargeError,
    TooLateError,
    UnknownModelError,
    UnknownRequestError,
    UnreachableError,
)
from triton_omni_client._results import (
    AudioEvent,
    Description,
    DoneEvent,
    Event,
    Reply,
    StageMetrics,
    TextEvent,
    TranscriptEvent,
    Usage,
)

__all__ = [
    "AsyncEventStream",
    "AsyncOmniClient",
    "Audio",
    "AudioEvent",
    "DeadlineExceededError",
    "Description",
    "DoneEvent",
    "Event",
    "EventStream",
    "ForbiddenError",
    "InternalError",
    "InvalidRequestError",
    "OmniClient",
    "OmniError",
    "OverloadedError",
    "Reply",
    "StageMetrics",
    "StageUnavailableError",
    "TextEvent",
    "TooLargeError",
    "TooLateError",
    "TranscriptEvent",
    "UnknownModelError",
    "UnknownRequestError",
    "UnreachableError",
    "Usage",
]
