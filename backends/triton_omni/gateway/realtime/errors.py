"""What goes into an `error` event."""

from typing import Any

from triton_omni_client import OmniError


class Refusal(Exception):
    """Of one event. The session goes on as it was."""

    def __init__(self, message: str, param: str | None = None, code: str = "invalid_value") -> None:
        super().__init__(message)
        self.param, self.code = param, code


def error_of(error: Refusal | OmniError) -> dict[str, Any]:
    if isinstance(error, Refusal):
        return {
            "type": "invalid_request_error",
            "code": error.code,
            "message": str(error),
            "param": error.param,
        }
    kind = "invalid_request_error" if error.status < 429 else "server_error"
    return {"type": kind, "code": str(error.status), "message": error.message, "param": None}
