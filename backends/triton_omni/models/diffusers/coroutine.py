"""A pipeline's call as a run: it pauses wherever it calls its denoiser, or counts a step."""

import copy
import inspect
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from typing import Any, Self

import torch
from diffusers import DiffusionPipeline, SchedulerMixin
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from greenlet import getcurrent, greenlet
from torch.nn import Module

from triton_omni.engines.diffusion.model import Call, Output, Turn
from triton_omni.models.diffusers.batching import batch_key


class _Paused(greenlet):  # type: ignore[misc]
    """Not a thread, which would have cuDNN and OpenMP set themselves up anew for each request."""

    device_type = "cpu"
    size: Hashable = None  # two sizes can give tensors of one shape


def pause(turn: Turn) -> Sequence[Output]:
    current = getcurrent()
    with torch.autocast(current.device_type, enabled=False):  # or it would hold for the runs in between
        return current.parent.switch(turn)


def drive(
    work: Callable[[], Any], device_type: str, size: Hashable
) -> Generator[Turn, Sequence[Output], Any]:
    running = _Paused(work)
    running.device_type, running.size = device_type, size
    try:
        given = running.switch()
        while not running.dead:
            given = running.switch((yield given))
        return given
    finally:
        if running:
            running.throw()


def hand_over(name: str, denoiser: Module) -> None:
    """Have runs wait for the stage to make this module's forward passes, so that it can batch them."""
    positions = list(inspect.signature(type(denoiser).forward).parameters)[1:]
    direct = denoiser._call_impl

    def wait_for_stage(*args: Any, **kwargs: Any) -> Any:
        if not isinstance(current := getcurrent(), _Paused):
            return direct(*args, **kwargs)
        arguments = dict(zip(positions, args, strict=False)) | kwargs
        wants_fields = arguments.pop("return_dict", True)
        device = current.device_type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        call = Call(name, arguments, str(autocast).removeprefix("torch.") if autocast else None)
        (output,) = pause(Turn([call], (current.size, batch_key(call))))
        return Transformer2DModelOutput(sample=output[0]) if wants_fields else output

    if "return_dict" in positions:
        # Not `forward`, which lies inside the hooks that gather shards, and which offloading replaces.
        vars(denoiser)["_call_impl"] = wait_for_stage


class Steps:
    """In place of the progress bar, which all pipelines have, though many have no callback."""

    def __init__(
        self, done: Callable[[int, int], None], iterable: Iterable[Any] = (), total: int = 0
    ) -> None:
        self._done, self._items, self._step = done, list(iterable), 0
        self.total = total or len(self._items)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        for item in self._items:
            yield item
            self.update()

    def update(self, n: int = 1) -> None:
        self._step += n
        self._done(self._step, self.total)

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_, **__: None  # a bar's label, and the like


def own_copy(pipeline: Any, done: Callable[[int, int], None]) -> Any:
    """It shares the weights. What a call changes, its attributes and schedulers, is its own."""
    own = copy.copy(pipeline)
    for name, value in vars(pipeline).items():
        if isinstance(value, SchedulerMixin):
            vars(own)[name] = copy.deepcopy(value)
        elif isinstance(value, DiffusionPipeline):
            vars(own)[name] = own_copy(value, done)
    vars(own)["progress_bar"] = lambda iterable=(), total=0, **_: Steps(done, iterable, total)
    return own
