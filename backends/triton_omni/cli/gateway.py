"""Run the OpenAI-compatible API and the playground before a running pipeline."""

import argparse

from triton_omni.cli import connection
from triton_omni_client import AsyncOmniClient


def add_arguments(parser: argparse.ArgumentParser) -> None:
    connection.add_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--web-port", type=int, default=9000, metavar="PORT", help="default: %(default)s")


def run(args: argparse.Namespace) -> int:
    import uvicorn

    from triton_omni.gateway.app import create_app
    from triton_omni.gateway.guards import Access

    uvicorn.run(
        create_app(AsyncOmniClient(**connection.settings(args)), Access()), host=args.host, port=args.web_port
    )
    return 0
