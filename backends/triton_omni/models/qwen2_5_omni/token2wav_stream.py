"""One reply's way from codes to sound, a chunk at a time.

A chunk's flow runs beside one more block, which stands in for all that follows and is then thrown away.
What precedes it is not run again: the DiT remembers, for each time of the flow, what the last block showed.
So the cut after that one block is the only thing that makes the mel differ from one whole decode.
"""

from collections.abc import Generator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from triton_omni.models.qwen2_5_omni.token2wav_dit import DiT, Window

LARGEST_CHUNK = 8  # blocks
LOOK_AHEAD = 1  # blocks
# In mel frames:
_CONTEXT = 24  # what BigVGAN hears of the mel before a chunk; more changes nothing above rounding
_HELD = 6  # of a chunk's end, which wait for the next because they hear most of the block that is thrown away
_FADE = 2  # of those, over which one chunk's sound gives way to the next one's

_STEPS = (1 - torch.cos(torch.linspace(0, torch.pi / 2, 10))).tolist()  # short ones first, as in transformers
TIMES = torch.tensor([a + (b - a) * third / 3 for a, b in pairwise(_STEPS) for third in range(4)])


def chunk_after(blocks: int) -> int:
    """1, 1, 2, 2, 4, 4, 8, ... blocks. A chunk is made while the ones before it play, so it is no longer."""
    return min(LARGEST_CHUNK, 1 << max(0, (blocks + 2).bit_length() - 2))


def _flow(state: Tensor) -> Generator[Tensor, Tensor, None]:
    """Runge-Kutta's 3/8 rule. Yields the state at each of `TIMES` for its velocity, and then the result."""
    for start, end in pairwise(_STEPS):
        step = end - start
        k1 = yield state
        k2 = yield state + step * k1 / 3
        k3 = yield state + step * (k2 - k1 / 3)
        k4 = yield state + step * (k1 - k2 + k3)
        state = state + step * (k1 + 3 * (k2 + k3) + k4) / 8
    yield state


class Stream:
    """`begin` a chunk, `advance` its `window` until that is gone, and give the sound of `mel` to `cut`."""

    def __init__(self, dit: DiT, speaker: int, seed: int) -> None:
        self._dit, self._speaker = dit, speaker
        self._random = torch.Generator().manual_seed(seed % 2**64)
        self._memory = list(dit.no_memory)
        self._codes = torch.zeros(0, dtype=torch.long)  # after the mel that is settled
        self._noise = torch.zeros(0, dit.mel_dim)  # for those codes
        self._context = torch.zeros(0, dit.mel_dim, device=dit.place.device)  # the settled mel's end
        self._tail: Tensor | None = None  # how the last chunk's sound would have gone on
        self._chunk = 0  # mel frames
        self.settled = 0  # mel frames
        self.last = False  # the chunk that was begun ends the reply
        self.window: Window | None = None
        self.mel: Tensor | None = None  # [mel frames, mel_dim]: a chunk, with context on both sides

    @property
    def wanted(self) -> int:
        """The codes that its next chunk needs."""
        blocks = chunk_after(self.settled // self._dit.block) + LOOK_AHEAD
        return blocks * self._dit.block // self._dit.repeats - len(self._codes)

    def begin(self, codes: list[Tensor]) -> None:
        """With fewer codes than are wanted, this is the last chunk."""
        dit, count = self._dit, sum(map(len, codes))
        self.last = count < self.wanted
        # torch draws in runs of 16 numbers and a mel frame is five, so pieces equal one whole draw.
        noise = torch.randn(count * dit.repeats, dit.mel_dim, generator=self._random)
        self._codes, self._noise = torch.cat([self._codes, *codes]), torch.cat([self._noise, noise])
        length = len(self._noise)
        self._chunk = length if self.last else length - LOOK_AHEAD * dit.block
        state = functional.pad(self._noise, (0, 0, 0, -length % dit.block)).unflatten(0, (-1, dit.block))
        self._flow = _flow(state.to(dit.place.device))
        condition, kept = dit.condition(self._codes, self._speaker), (self._chunk - 1) // dit.block
        self.window = Window(next(self._flow), condition, self.settled, length, kept, self._memory)

    def advance(self, velocity: Tensor) -> None:
        window = self.window
        assert window is not None
        window.state = self._flow.send(velocity)
        window.time += 1
        if window.time == len(TIMES):
            self.mel = torch.cat([self._context, window.state.flatten(0, 1)[: window.length]])
            self.window = None

    def cut(self, sound: Tensor) -> Tensor:
        """The samples of `mel` -> those that are new and will not change."""
        assert self.mel is not None
        hop, end = len(sound) // len(self.mel), len(self._context) + self._chunk
        start, stop = max(0, len(self._context) - _HELD), end if self.last else end - _HELD
        samples = sound[start * hop : stop * hop].clone()
        if self._tail is not None:
            overlap = samples[: len(self._tail)]
            overlap.lerp_(self._tail, torch.linspace(1, 0, len(overlap)))
        self._tail = sound[stop * hop : (stop + _FADE) * hop].clone()
        self._context, self.mel = self.mel[:end][-(_CONTEXT + _HELD) :], None
        self._codes, self._noise = self._codes[self._chunk // self._dit.repeats :], self._noise[self._chunk :]
        self.settled += self._chunk
        return samples
