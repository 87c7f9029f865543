"""`/v1/realtime`: a spoken conversation over a WebSocket."""

from triton_omni.gateway.realtime.connection import router

__all__ = ["router"]
