"""The program of a process that holds one shard. An answer that is a string is an error."""

import json
import sys

import msgspec
import torch

from triton_omni.engines.diffusion.channel import Channel
from triton_omni.engines.diffusion.model import Call
from triton_omni.engines.diffusion.parts import Parts, Source
from triton_omni.engines.diffusion.shards import Group
from triton_omni.protocol.diffusion import Lora


def follow(channel: Channel) -> None:
    source, group = msgspec.convert(json.loads(channel.receive()), tuple[Source, Group])
    channel.device = torch.device(source.stage.device)
    if channel.device.type == "cuda":
        torch.cuda.set_device(channel.device)
    parts = Parts(source, group, loaded=lambda: channel.send(None))
    assert parts.shard
    while True:
        call, loras = channel.receive()
        parts.select(msgspec.convert(loras, tuple[Lora, ...]), {})
        answer = parts.shard.forward(Call(*call))
        channel.send(f"{type(answer).__name__}: {answer}" if isinstance(answer, Exception) else answer)
        parts.trim_memory()


def main() -> None:
    channel = Channel(int(sys.argv[1]), torch.device("cpu"))
    try:
        with torch.inference_mode():
            follow(channel)
    except (EOFError, ConnectionError):
        pass  # the stage has ended
    except Exception as error:
        channel.send(f"{type(error).__name__}: {error}")
        raise


if __name__ == "__main__":
    main()
