"""Ask a running server one question, or hold a conversation."""

import argparse
import contextlib
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from triton_omni.cli import connection
from triton_omni.cli.reply import modalities_for, note, show_reply
from triton_omni.protocol.errors import SetupError
from triton_omni.protocol.params import unknown
from triton_omni_client import Description, OmniClient, OmniError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "text", nargs="?", metavar="TEXT", help="what to ask; with no input, each line of stdin is a turn"
    )
    connection.add_arguments(parser)
    parser.add_argument(
        "--audio", type=Path, action="append", metavar="FILE", help="a recording to send; may be repeated"
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="a .wav file for the spoken reply; each turn replaces it"
    )
    parser.add_argument("--voice", help="who speaks the reply")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="the longest reply, in tokens")
    parser.add_argument("--temperature", type=float, metavar="T", help="0 always takes the likeliest token")
    parser.add_argument("--seed", type=int, metavar="N", help="makes the reply repeatable")


def run(args: argparse.Namespace) -> int:
    modalities = modalities_for(args.out)
    if args.voice and "audio" not in modalities:
        raise SetupError("--voice: nothing is spoken without a file to save it in; add --out reply.wav")

    with OmniClient(args.url, model=args.name) as client:
        # Asked first, so that nobody types a turn to a server that is not there.
        description = client.describe()
        if args.audio and "transcript" in description.modalities:
            modalities.append("transcript")
        options = {
            "modalities": modalities,
            "max_tokens": args.max_tokens,
            "temperature": args.temperature,
            "seed": args.seed,
            "stages": _voice_settings(description, args.voice) if args.voice else None,
        }
        if args.text is None and not args.audio:
            return _converse(client, options, args.out)
        show_reply(client.stream(args.text, audio=args.audio, **options), args.out)
    return 0


def _voice_settings(description: Description, voice: str) -> dict[str, dict[str, str]]:
    if voice.lower() not in map(str.lower, description.voices):
        raise SetupError(f"--voice: {unknown('voice', voice, description.voices)}")
    # A pipeline file names its stages freely, so the talker is found by its kind.
    return {
        name: {"voice": voice}
        for name, stage in description.stages.items()
        if stage["kind"].rpartition(".")[2] == "talker"
    }


def _converse(client: OmniClient, options: dict[str, Any], out: Path | None) -> int:
    """A turn that fails or is interrupted stays out of the history. From a pipe, a failure gives status 1."""
    interactive = sys.stdin.isatty()
    history: list[dict[str, str]] = []
    failed = False
    for text in _turns(interactive):
        try:
            shown = show_reply(client.stream(text, messages=history, **options), out)
        except OmniError as error:
            note(f"triton-omni: {error}")
            failed = True
        except KeyboardInterrupt:
            if not interactive:
                raise
            note("Stopped.")
        else:
            history += [{"role": "user", "content": text}, {"role": "assistant", "content": shown.text}]
    return int(failed and not interactive)


def _turns(interactive: bool) -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        # Bytes that are not text then fail their own turn, at the server, and not the conversation.
        sys.stdin.reconfigure(errors="surrogateescape")
    if interactive:
        note("Type a message. Ctrl-C stops a reply, and Ctrl-D ends the conversation.")
    # Line editing draws on stdout, which is for the replies alone unless it is the terminal too.
    editing = interactive and sys.stdout.isatty()
    if editing:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` its line editing)
    while True:
        if interactive and not editing:
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = input("> " if editing else "")
        except EOFError:
            if interactive:
                note("")
            return
        if line.strip():
            yield line.strip()
