"""Start a pipeline, ask it one question, save its speech, and stop."""

import argparse
from pathlib import Path
from typing import Any

from triton_omni.cli.launch import launched
from triton_omni.cli.options import add_pipeline_arguments
from triton_omni.cli.reply import modalities_for, note, print_timings, show_reply
from triton_omni.triton.server import Address
from triton_omni_client import OmniClient

_QUESTION = "What is the capital of France, and what is it famous for?"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_pipeline_arguments(parser)
    parser.add_argument("--text", default=_QUESTION, help="the question")
    parser.add_argument(
        "--out", type=Path, default=Path("reply.wav"), metavar="FILE", help="default: %(default)s"
    )


def run(args: argparse.Namespace) -> int:
    wanted = modalities_for(args.out)
    with (
        launched(args, Address.unused()) as (pipeline, server),
        OmniClient(f"{server.address.host}:{server.address.grpc_port}", model=pipeline.name) as client,
    ):
        offered = client.describe().modalities
        modalities = [modality for modality in wanted if modality in offered]
        sampling: dict[str, Any] = {"max_tokens": 16, "seed": 0} if args.tiny else {"max_tokens": 256}
        note(f"\n> {args.text}\n")
        events = client.stream(args.text, modalities=modalities, **sampling)
        print_timings(show_reply(events, args.out if "audio" in modalities else None))
    return 0
