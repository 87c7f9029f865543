"""Holding a served stage still, so that a test decides what happens first."""

from contextlib import contextmanager


@contextmanager
def paused(admin, stage):
    admin.collective_rpc("pause", stages=stage)
    try:
        yield
    finally:
        admin.collective_rpc("resume", stages=stage)
