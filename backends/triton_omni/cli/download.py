"""Fetch all that a pipeline needs to run offline."""

import argparse

from triton_omni.cli.options import add_pipeline_arguments, add_stages_argument, chosen_pipeline, fetch_models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_pipeline_arguments(parser, required=True)
    add_stages_argument(parser)


def run(args: argparse.Namespace) -> int:
    pipeline = chosen_pipeline(args)
    if not args.tiny:
        fetch_models(pipeline)
    return 0
