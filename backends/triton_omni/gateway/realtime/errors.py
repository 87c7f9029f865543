"""What goes into an `error` event."""

from typing import Any

from triton_omni.gateway.errors import ApiError
from triton_omni_client import OmniError


class Refusal(ApiError):
    """Of one event. The session goes on as it was."""

    def __init__(self, message: str, param: str | None = None, code: str = "invalid_value") -> None:
        super().__init__(400, message, param, code)


def error_of(error: ApiError | OmniError) -> dict[str, Any]:
    return (ApiError.of(error) if isinstance(error, OmniError) else error).body["error"]
