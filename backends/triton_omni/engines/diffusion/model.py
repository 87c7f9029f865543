"""What a diffusion model is to the stage that drives it."""

from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor

from triton_omni.protocol.messages import Media, StageInfo


class Sound(NamedTuple):
    samples: NDArray[np.float32]  # [samples, channels]
    rate: int


class Film(NamedTuple):
    frames: NDArray[np.uint8]  # [count, height, width, 3]
    fps: float
    sound: Sound | None


Made = Image | Film | Sound | Tensor  # a tensor is latents


@dataclass
class Order:
    """What one job asks for."""

    params: Any  # the kind's own `DiffusionParams`
    seed: int
    wants: frozenset[str]
    text: str = ""
    media: Sequence[Media] = ()
    captions: list[Tensor] = field(default_factory=list)  # [tokens, hidden]: the prompt's, then any negative
    # Told each step that is done, the number of steps, and perhaps a preview.
    report: Callable[[int, int, Image | None], None] = lambda *_: None
    # Asked before each step, with the number that are done, for a caption to replace the prompt's.
    steer: Callable[[int], Tensor | None] = lambda _: None
    trial: bool = False  # for warming up: a size is then a wish, not a demand

    def previews(self, step: int, steps: int) -> bool:
        interval = self.params.preview_interval
        return "progress" in self.wants and interval > 0 and step % interval == 0 and step < steps


class Call(NamedTuple):
    """One forward pass of a denoiser."""

    denoiser: str  # its name in the pipeline
    arguments: dict[str, Any]
    autocast: str | None = None  # a dtype's name


class Turn(NamedTuple):
    """The calls that a run waits for. With none, it only lets others go before it does work of its own."""

    calls: Sequence[Call] = ()
    key: Hashable = None  # calls may share a batch if this is equal


Output = tuple[Any, ...]  # what a denoiser returns

# One image's way from noise to pixels. It is sent the outputs of the calls that it yields.
Run = Generator[Turn, Sequence[Output], list[Made]]


class Plan(NamedTuple):
    run: Callable[[], Run]
    pixels: int  # of all frames: with `steps`, how much work it is
    steps: int


class Model(Protocol):
    info: StageInfo
    batch_pixels: int  # the most that the runs of one batch may have together

    def captions(self, params: Any) -> tuple[str, ...]:
        """The sequences that must be whole before an order with these parameters can run."""

    def plan(self, order: Order) -> Plan:
        """Checks the order and decodes its files. Runs on another thread, and before captions have come."""

    def can_merge(self, calls: Sequence[Call]) -> bool:
        """Whether these, which have one key, give in a batch what they give alone."""

    def merge(self, calls: Sequence[Call]) -> Call: ...

    def split(self, output: Output, calls: Sequence[Call]) -> list[Output]: ...

    def trial(self, recipe: dict[str, Any], largest: bool) -> Order:
        """An order to warm up with. The recipe overrides what the model derives."""
