"""`/v1/realtime`: a spoken conversation over a WebSocket."""

from fastapi import APIRouter

router = APIRouter()
