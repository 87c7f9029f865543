"""The gateway on a thread, so that it lives and dies with the command that runs it."""

import socket
import threading
from pathlib import Path

import uvicorn

from triton_omni.gateway.app import create_app
from triton_omni.gateway.guards import Access
from triton_omni_client import AsyncOmniClient


class WebServer:
    def __init__(
        self,
        listener: socket.socket,
        client: AsyncOmniClient,
        access: Access,
        cert: Path | None = None,
        key: Path | None = None,
    ) -> None:
        # Connections inherit it. asyncio leaves it unset on such a socket, and chunks would wait for ACKs.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(
            create_app(client, access),
            loop="asyncio",
            http="h11",
            ws="websockets-sansio",
            ws_max_size=access.max_body_bytes,
            ws_per_message_deflate=False,
            timeout_keep_alive=75,  # longer than clients' and proxies' own, or a request can meet the close
            log_config=None,
            access_log=False,
            server_header=False,
            ssl_certfile=cert,
            ssl_keyfile=key,
        )
        config.load()  # here, where its errors reach the user
        self._server = uvicorn.Server(config)
        self._ended = threading.Event()  # a `join` that Ctrl-C interrupts marks its thread as ended
        threading.Thread(target=self._run, args=(listener,), daemon=True).start()

    def wait(self) -> None:
        self._ended.wait()

    def stop(self, grace_seconds: float) -> None:
        """Takes no more connections, and ends the responses that outlast the grace."""
        if not self._server.should_exit:
            self._server.config.timeout_graceful_shutdown = max(1, round(grace_seconds))
            self._server.should_exit = True
            self._ended.wait(grace_seconds + 3)

    def _run(self, listener: socket.socket) -> None:
        try:
            self._server.run([listener])
        finally:
            self._ended.set()
