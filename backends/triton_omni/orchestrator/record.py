"""What is remembered of a request once it is over: for the metrics, and for one line of the log."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from triton_omni.protocol.errors import RequestError

OUTCOMES = (
    "stop",
    "length",
    "tool_calls",
    "abort",
    "cancelled",
    "invalid_request",
    "too_large",
    "overloaded",
    "internal",
    "stage_unavailable",
    "deadline_exceeded",
)


@dataclass
class Record:
    """It holds nothing that a user wrote."""

    request_id: str | None = None  # one that was refused has none
    outcome: str | None = None
    arrived: float = field(default_factory=time.monotonic)
    began: float = 0.0  # with its whole input
    first: dict[str, float] = field(default_factory=dict)  # by stream: seconds since it began
    seconds: float = 0.0
    ended: float = 0.0
    summary: Mapping[str, Any] = field(default_factory=dict)  # of its first choice to end

    def gave(self, stream: str) -> None:
        if stream not in self.first:
            self.first[stream] = time.monotonic() - self.began

    def done(self, summary: Mapping[str, Any]) -> None:
        if not self.summary:
            self.summary, self.seconds = summary, time.monotonic() - self.began

    def failed(self, error: RequestError) -> "Record":
        self.outcome = self.outcome or error.status.name.lower()
        return self

    @property
    def ending(self) -> str:
        return self.outcome or self.summary["finish_reason"]

    @property
    def real_time_factor(self) -> float | None:
        audio = self.summary and self.ending in ("stop", "length") and self.summary["usage"]["audio_seconds"]
        return self.seconds / audio if audio else None

    def line(self) -> str:
        return json.dumps(
            {
                "request_id": self.request_id,
                "outcome": self.ending,
                "ms": round(1000 * (self.ended - self.arrived), 2),
                **{key: self.summary[key] for key in ("usage", "stages") if key in self.summary},
            }
        )
