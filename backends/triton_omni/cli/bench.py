"""Measure a running server: latency, playback stalls and throughput."""

import argparse
import json
from typing import Any

from triton_omni.cli import connection
from triton_omni.cli.measure import measure
from triton_omni.cli.reply import note, printable
from triton_omni.cli.tables import format_reports
from triton_omni.protocol.errors import SetupError
from triton_omni_client import OmniClient

PROMPTS = (
    "Why is the sky blue?",
    "Tell me a short story about a lighthouse keeper.",
    "How do I make a good cup of tea?",
    "Explain to a ten-year-old how an aeroplane stays in the air.",
    "I have one free day in Lisbon and I like walking. What should I see?",
    "What is the difference between weather and climate?",
    "Give me three tips for sleeping better.",
    "My bread comes out dense every time, although the dough rises well. What am I doing wrong?",
)
# Not among those that are measured, so that no cache holds one of them beforehand.
_WARM_UP_PROMPT = "Say hello, and tell me what you can do."
_DEFAULT_MAX_TOKENS = 80
_ARGUMENTS_OF_STREAM = {
    "self",
    "text",
    "messages",
    "audio",
    "image",
    "video",
    "mask",
    "tools",
    "modalities",
    "timeout",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    connection.add_arguments(parser)
    parser.add_argument(
        "--concurrency",
        type=_counts,
        default="1,4,8",
        metavar="N,N",
        help="the numbers of users to measure; each sends a request as its last one ends (%(default)s)",
    )
    parser.add_argument(
        "--requests", type=_count, metavar="N", help="at each concurrency (2 for each user, and at least 8)"
    )
    parser.add_argument(
        "--modalities",
        type=_names,
        metavar="A,B",
        help="what to ask for (text and audio, or else an image or video)",
    )
    parser.add_argument(
        "--prompt", action="append", metavar="TEXT", help="in place of the built-in ones; may be repeated"
    )
    parser.add_argument(
        "--max-tokens", type=_count, metavar="N", help=f"the longest reply, in tokens ({_DEFAULT_MAX_TOKENS})"
    )
    parser.add_argument(
        "--sampling-parameters",
        type=_sampling_parameters,
        default={},
        metavar="JSON",
        help="""for every request, as in '{"ignore_eos": true}'""",
    )


def run(args: argparse.Namespace) -> int:
    most = max(args.concurrency)
    if args.requests and args.requests < most:
        raise SetupError(f"--requests {args.requests} cannot keep {most} users busy; give at least {most}")
    options = dict(args.sampling_parameters)
    if args.max_tokens:
        options["max_tokens"] = args.max_tokens

    with OmniClient(**connection.settings(args)) as client:
        offered = client.describe().modalities
        options["modalities"] = (
            args.modalities or [m for m in ("text", "audio") if m in offered] or offered[:1]
        )
        if "text" in offered:
            options.setdefault("max_tokens", _DEFAULT_MAX_TOKENS)
        note("Warming up...")
        # Bad options end the command here, and not after a whole run of failures.
        for _ in client.stream(_WARM_UP_PROMPT, **options):
            pass

    prompts = args.prompt or PROMPTS
    reports = []
    for concurrency in args.concurrency:
        count = args.requests or max(8, 2 * concurrency)
        note(f"Sending {count} requests, {concurrency} at a time...")
        requests = [{"text": prompts[i % len(prompts)], **options} for i in range(count)]
        reports.append(measure(requests=requests, concurrency=concurrency, **connection.settings(args)))
    note("")
    print(printable(format_reports(reports)))
    return int(any(report.failures for report in reports))


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _counts(text: str) -> list[int]:
    return [_count(part) for part in text.split(",")]


def _names(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def _sampling_parameters(text: str) -> dict[str, Any]:
    try:
        values = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not JSON ({error})") from None
    if not isinstance(values, dict):
        raise argparse.ArgumentTypeError("""not a JSON object, such as '{"temperature": 0}'""")
    if misplaced := sorted(_ARGUMENTS_OF_STREAM & values.keys()):
        raise argparse.ArgumentTypeError(f"{misplaced[0]!r} is not a sampling parameter")
    return values
