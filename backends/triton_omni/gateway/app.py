"""The gateway as an ASGI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from triton_omni.gateway import realtime
from triton_omni_client import AsyncOmniClient


def create_app(client: AsyncOmniClient) -> FastAPI:
    """Routes find the client in `app.state.client`. It is closed with the application."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with client:
            yield

    app = FastAPI(lifespan=lifespan, docs_url=None, redoc_url=None, openapi_url=None)
    app.state.client = client
    app.include_router(realtime.router)
    return app
