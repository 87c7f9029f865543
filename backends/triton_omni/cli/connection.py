"""The options with which a command finds a running pipeline."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", default="localhost:8001", metavar="HOST:PORT", help="the server's gRPC address (%(default)s)"
    )
    parser.add_argument("--name", default="omni", help="the pipeline's name (%(default)s)")
