"""Run a pipeline on Triton, and watch over it."""

import argparse
from contextlib import suppress

from triton_omni.cli.launch import launched
from triton_omni.cli.options import add_pipeline_arguments
from triton_omni.cli.reply import note
from triton_omni.triton.server import Address
from triton_omni.triton.supervisor import Supervisor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_pipeline_arguments(parser)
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


def run(args: argparse.Namespace) -> int:
    address = Address(args.host, args.http_port, args.grpc_port, args.metrics_port)
    with suppress(KeyboardInterrupt), launched(args, address) as (pipeline, server):
        note(
            f"Serving {pipeline.name} on {address.host}: gRPC {address.grpc_port}, HTTP {address.http_port}, "
            f"metrics {address.metrics_port}. Triton's log is {server.log}. Ctrl-C stops it."
        )
        with Supervisor(server, note) as supervisor:
            with suppress(KeyboardInterrupt):
                supervisor.wait_for_shutdown()
            note(
                f"Finishing the running requests, for {args.grace_seconds:g} s at most. Ctrl-C stops at once."
            )
            supervisor.drain(args.grace_seconds)
    return 0
