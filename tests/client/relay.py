"""A TCP relay in front of a real server, which shows what a client puts on the wire."""

import contextlib
import select
import socket
import threading

HTTP2_PREFACE_LENGTH = 24
RST_STREAM, PING = 3, 6
ABORT = b'"type": "abort"'


class Relay:
    def __init__(self, target, tls=None):
        host, port = target.rsplit(":", 1)
        self._target = (host, int(port))
        self._tls = tls
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self._silent = set()
        self._changed = threading.Condition()
        self.url = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.sent = []  # by the client, on each connection
        self.received = bytearray()  # from the server, on all
        threading.Thread(target=self._accept, daemon=True).start()

    def has_sent(self, data):
        return any(data in each for each in self.sent)

    def wait_until(self, condition):
        with self._changed:
            assert self._changed.wait_for(condition, 60)

    def sees_an_abort(self):
        """As a message, since a cancelled stream can crash Triton."""
        self.wait_until(lambda: self.has_sent(ABORT))
        return RST_STREAM not in self.frame_types()

    def go_silent(self):
        """The open connections lose all that is sent and stay open, as when a machine loses its power."""
        self._silent.update(self._sockets)

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def frame_types(self):
        for data in map(bytes, self.sent):
            at = HTTP2_PREFACE_LENGTH
            while at + 9 <= len(data):
                yield data[at + 3]
                at += 9 + int.from_bytes(data[at : at + 3])

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=self._listener.accept()[:1], daemon=True).start()

    def _carry(self, client):
        with contextlib.suppress(OSError, ValueError):  # `select` raises ValueError after `close`
            if self._tls:
                client = self._tls.wrap_socket(client, server_side=True)
            with client, socket.create_connection(self._target) as server:
                self._sockets += [client, server]
                for each in (client, server):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.sent.append(sent := bytearray())
                while True:
                    for source in select.select([client, server], [], [])[0]:
                        if not (data := source.recv(1 << 16)):
                            return
                        with self._changed:
                            (sent if source is client else self.received).extend(data)
                            self._changed.notify_all()
                        if source not in self._silent:
                            (server if source is client else client).sendall(data)
