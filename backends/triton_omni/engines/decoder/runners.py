"""Two ways to run a decode step: as it is written, or by replaying a recording of it."""

from collections.abc import Callable
from collections.abc import Sequence as Many

import torch

from triton_omni.engines.decoder.sequence import Sequence
from triton_omni.engines.decoder.step import DecodeStep, Inputs, Outputs
from triton_omni.engines.prefix import PAGE, pages_for

# Attention reads a batch as a rectangle, every row as long as the longest. This bounds its area.
MAX_RECTANGLE = pages_for(128 * 1024)

Replay = Callable[[], Outputs]
Record = Callable[[Replay], Replay]


def most_rows(pages: int) -> int:
    """How many sequences may share a step in which the longest has that many pages."""
    return max(1, MAX_RECTANGLE >> (pages - 1).bit_length())


class EagerRunner:
    def __init__(self, step: DecodeStep) -> None:
        self._step = step

    def __call__(self, sequences: Many[Sequence]) -> Outputs:
        inputs = self._step.inputs(sequences, len(sequences), max(len(each.pages) for each in sequences))
        settings = [each.sampling for each in sequences]
        widths = [s.top_k if s.top_k > 0 else 2**31 if s.top_p < 1 else 1 for s in settings if s.temperature]
        return self._step(inputs, max(widths, default=0), any(s.repetition_penalty != 1 for s in settings))


class GraphRunner:
    """One graph for each batch size and context length. Both are padded up to a power of two."""

    def __init__(self, step: DecodeStep, max_batch: int, max_length: int, record: Record) -> None:
        self._step = step
        self._batches = _doubling(1, max_batch)
        self._pages = _doubling(256 // PAGE, pages_for(max_length))
        # Largest first, so that the others fit in the memory that it leaves in the pool.
        self._graphs = {
            (batch, pages): self._record(batch, pages, record)
            for pages in reversed(self._pages)
            for batch in reversed(self._batches)
            if batch <= most_rows(pages)
        }

    def _record(self, batch: int, pages: int, record: Record) -> tuple[Inputs, Replay]:
        buffers = self._step.inputs([], batch, pages)
        return buffers, record(lambda: self._step(buffers))

    def __call__(self, sequences: Many[Sequence]) -> Outputs:
        batch = next(size for size in self._batches if size >= len(sequences))
        pages = next(size for size in self._pages if all(size >= len(each.pages) for each in sequences))
        buffers, replay = self._graphs[batch, pages]
        for buffer, values in zip(buffers, self._step.inputs(sequences, batch, pages), strict=True):
            buffer.copy_(values)
        # The next replay overwrites a graph's outputs.
        return Outputs(*(output[: len(sequences)].clone() for output in replay()))


def _doubling(first: int, last: int) -> list[int]:
    return [first << n for n in range(last.bit_length()) if first << n < last] + [last]


def cuda_graphs() -> Record:
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(step: Replay) -> Replay:
        # Libraries choose kernels and take workspace on their first call, which a capture forbids.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        graph = torch.cuda.CUDAGraph()
        # Triton's stub has threads of its own that may call CUDA meanwhile.
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            outputs = step()

        def replay() -> Outputs:
            graph.replay()
            return outputs

        return replay

    return record
