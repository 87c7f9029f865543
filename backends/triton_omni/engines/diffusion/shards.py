"""Offload over several processes. Each holds a shard of every block, gathers the rest through
torch.distributed one block ahead, and computes its own part of a batch.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import msgspec
import torch
from torch import Tensor, distributed
from torch.nn import Module, ModuleList

from triton_omni.engines.arrays import to_array, to_tensor
from triton_omni.engines.diffusion.model import Call, Output
from triton_omni.protocol.diffusion import Lora
from triton_omni.protocol.errors import RequestError, SetupError, Status
from triton_omni.protocol.messages import Array

_PATIENCE = timedelta(minutes=5)  # for one gather; the first may wait for a compiler


@dataclass(frozen=True)
class Group:
    meeting: str  # a file
    rank: int
    size: int

    def join(self, denoisers: Mapping[str, Module], device: torch.device) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

        on_gpu = device.type == "cuda"
        for backend in ("GLOO", "NCCL"):  # all ranks are on this machine
            os.environ.setdefault(f"{backend}_SOCKET_IFNAME", "lo")
        store = distributed.FileStore(self.meeting, self.size)  # type: ignore[attr-defined]
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo", store=store, rank=self.rank, world_size=self.size, timeout=_PATIENCE
        )
        mesh = init_device_mesh(device.type, (self.size,))
        policy = CPUOffloadPolicy(pin_memory=on_gpu)
        for denoiser in denoisers.values():
            lists = [child for child in denoiser.children() if isinstance(child, ModuleList)]
            blocks: list[Any] = [block for each in lists for block in each]
            for module in (*blocks, denoiser):
                fully_shard(module, mesh=mesh, reshard_after_forward=True, offload_policy=policy)
            for block, following in pairwise(blocks):
                block.set_modules_to_forward_prefetch([following])


def forward(denoisers: Mapping[str, Module], call: Call, device: torch.device) -> Output:
    with torch.autocast(device.type, getattr(torch, call.autocast)) if call.autocast else nullcontext():
        return denoisers[call.denoiser](**call.arguments, return_dict=False)


class Channel:
    """Nested lists, tuples and dictionaries of tensors and plain values, with no pickle."""

    def __init__(self, descriptor: int, device: torch.device) -> None:
        self._connection, self.device = Connection(descriptor), device

    def send(self, value: Any) -> None:
        self._connection.send_bytes(msgspec.msgpack.encode(self._pack(value)))

    def receive(self) -> Any:
        return self._unpack(msgspec.msgpack.decode(self._connection.recv_bytes()))

    def _pack(self, value: Any) -> Any:
        match value:
            case Tensor():
                array = to_array(value)
                return "tensor", (array.dtype, array.shape, array.data)
            case dict():
                return "dict", {key: self._pack(item) for key, item in value.items()}
            case list() | tuple():
                return "list" if isinstance(value, list) else "tuple", [self._pack(item) for item in value]
        return "plain", value

    def _unpack(self, packed: Any) -> Any:
        kind, value = packed
        match kind:
            case "tensor":
                return to_tensor(Array(*value)).to(self.device)
            case "dict":
                return {key: self._unpack(item) for key, item in value.items()}
            case "list" | "tuple":
                return (list if kind == "list" else tuple)(map(self._unpack, value))
        return value


class Followers:
    """The processes beside the stage's own, which is rank 0. They end when their channel closes."""

    def __init__(self, source: Any, size: int) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="triton-omni-shards-")
        self.group = Group(f"{self._folder.name}/meeting", 0, size)
        self._channels, self._processes = [], []
        self._broken: str | None = None
        stage = source.stage
        self._device = torch.device(stage.device)
        for rank in range(1, size):
            ours, theirs = socket.socketpair()
            command = [sys.executable, "-m", f"{__package__}.follower", str(theirs.fileno())]
            with theirs:
                self._processes.append(subprocess.Popen(command, pass_fds=[theirs.fileno()]))
            self._channels.append(Channel(ours.detach(), self._device))
            device = f"cuda:{stage.gpus[rank]}" if stage.gpus else "cpu"
            orders = (replace(source, stage=replace(stage, device=device)), replace(self.group, rank=rank))
            self._channels[-1].send(json.dumps(msgspec.to_builtins(orders)))

    def wait_until_loaded(self) -> None:
        try:
            _receive_all(self._channels)
        except (EOFError, OSError, RuntimeError) as error:
            raise SetupError(f"a shard's process failed to load ({error or 'it died'})") from error

    def run(
        self, denoisers: Mapping[str, Module], calls: Sequence[Call], loras: Sequence[Lora]
    ) -> list[Output]:
        """A process with no call of its own repeats the first, since every one takes part in each gather."""
        if self._broken is None:
            try:
                for rank, channel in enumerate(self._channels, 1):
                    channel.send((calls[rank if rank < len(calls) else 0], msgspec.to_builtins(loras)))
                return [forward(denoisers, calls[0], self._device), *_receive_all(self._channels)][
                    : len(calls)
                ]
            except Exception as error:  # the ranks are now at different gathers, and cannot meet again
                self._broken = f"{type(error).__name__}: {error}"
                for process in self._processes:
                    process.kill()
                    process.wait()
        raise RequestError(Status.STAGE_UNAVAILABLE, f"a shard failed ({self._broken}); restart the server")


def _receive_all(channels: Sequence[Channel]) -> list[Any]:
    answers = [channel.receive() for channel in channels]
    for answer in answers:
        if isinstance(answer, str):
            raise RuntimeError(answer)
    return answers
