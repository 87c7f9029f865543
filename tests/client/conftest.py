"""A TCP relay in front of the real server, which shows what the SDK puts on the wire."""

import contextlib
import select
import socket
import ssl
import threading
import time

import pytest

HTTP2_PREFACE_LENGTH = 24
RST_STREAM = 3


class Relay:
    def __init__(self, target: str, tls: ssl.SSLContext | None) -> None:
        host, port = target.rsplit(":", 1)
        self._target = (host, int(port))
        self._tls = tls
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.url = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.sent: list[bytearray] = []  # by the client, on each connection
        threading.Thread(target=self._accept, daemon=True).start()

    def sees_an_abort(self, within: float = 5) -> bool:
        """As a message, since a cancelled stream can crash Triton."""
        deadline = time.monotonic() + within
        while b'"type": "abort"' not in b"".join(self.sent):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        return RST_STREAM not in self._frame_types()

    def close(self) -> None:
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _frame_types(self):
        for data in map(bytes, self.sent):
            at = HTTP2_PREFACE_LENGTH
            while at + 9 <= len(data):
                yield data[at + 3]
                at += 9 + int.from_bytes(data[at : at + 3])

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=self._listener.accept()[:1], daemon=True).start()

    def _carry(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError, ValueError):  # `select` raises ValueError after `close`
            if self._tls:
                client = self._tls.wrap_socket(client, server_side=True)
            with client, socket.create_connection(self._target) as server:
                self._sockets += [client, server]
                self.sent.append(sent := bytearray())
                while True:
                    for source in select.select([client, server], [], [])[0]:
                        if not (data := source.recv(1 << 16)):
                            return
                        if source is client:
                            sent += data
                        (server if source is client else client).sendall(data)


@pytest.fixture
def start_relay(omni_server):
    with contextlib.ExitStack() as stack:
        yield lambda tls=None: stack.enter_context(contextlib.closing(Relay(omni_server.url, tls)))


@pytest.fixture
def relay(start_relay):
    return start_relay()


@pytest.fixture
def dead_url():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"
