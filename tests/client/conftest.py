import contextlib
import socket

import pytest

from tests.client.relay import Relay
from tests.servers import becomes_idle, operator


@pytest.fixture
def start_relay(omni_server):
    with contextlib.ExitStack() as stack:
        yield lambda tls=None: stack.enter_context(contextlib.closing(Relay(omni_server.url, tls)))


@pytest.fixture
def relay(start_relay):
    return start_relay()


@pytest.fixture
def endless(omni_server):
    """The arguments of a request that gives some text and never ends, since its talker is paused."""
    with operator(omni_server) as client:
        client.collective_rpc("pause", stages=["talker"])
        yield {"modalities": ["text", "audio"], "max_tokens": 8, "ignore_eos": True, "seed": 1}
        client.collective_rpc("resume", stages=["talker"])
    becomes_idle(omni_server, 60)


@pytest.fixture
def dead_url():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"
