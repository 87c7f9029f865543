"""Real gateways for the tests."""

import os
import socket
import subprocess
from contextlib import contextmanager, suppress

from tests.servers import COMMAND, eventually
from triton_omni.triton.server import Address


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@contextmanager
def gateway(server, *arguments, **environment):
    """`triton-omni gateway` before that server. Gives its URL, as in `http://127.0.0.1:9000`."""
    port = Address.unused().http_port
    command = [COMMAND, "gateway", f"--url={server.url}", f"--web-port={port}", *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | environment) as process:
        try:
            eventually(lambda: listens(port) or process.poll() is not None)
            assert process.poll() is None
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
