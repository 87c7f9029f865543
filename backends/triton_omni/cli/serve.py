"""Run a pipeline on Triton, and watch over it."""

import argparse
from contextlib import suppress
from pathlib import Path

from triton_omni.cli.launch import launched
from triton_omni.cli.options import add_pipeline_arguments, add_stages_argument
from triton_omni.triton.server import Address
from triton_omni.triton.supervisor import Supervisor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_pipeline_arguments(parser)
    add_stages_argument(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    for name, port in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
        parser.add_argument(
            f"--{name}-port", type=int, default=port, metavar="PORT", help="default: %(default)s"
        )
    parser.add_argument(
        "--grace-seconds",
        type=float,
        default=30,
        metavar="SECONDS",
        help="how long running requests may take once it is told to stop (default: %(default)s)",
    )
    parser.add_argument(
        "--log", metavar="FILE", help="for Triton's log, or - for stderr (default: a temporary file)"
    )
    for name, what in (
        ("cert", "certificate"),
        ("key", "private key"),
        ("ca", "authority of clients' certificates"),
    ):
        parser.add_argument(f"--tls-{name}", type=Path, metavar="PEM", help=f"for the gRPC port: the {what}")


def run(args: argparse.Namespace) -> int:
    address = Address(
        args.host, args.http_port, args.grpc_port, args.metrics_port, args.tls_cert, args.tls_key, args.tls_ca
    )
    with suppress(KeyboardInterrupt), launched(args, address, args.log) as (pipeline, server):
        server.log.shows_requests = True
        server.log.tell(
            f"Serving {', '.join(args.stages or [pipeline.name])} on {address.host}: "
            f"gRPC {address.grpc_port}, HTTP {address.http_port}, metrics {address.metrics_port}. "
            f"Triton's log is {server.log}. Ctrl-C stops it."
        )
        with Supervisor(server, pipeline.name) as supervisor:
            with suppress(KeyboardInterrupt):
                supervisor.wait_for_shutdown()
            server.log.tell(
                f"Finishing the running requests, for {args.grace_seconds:g} s at most. Ctrl-C stops at once."
            )
            supervisor.drain(args.grace_seconds)
    return 0
