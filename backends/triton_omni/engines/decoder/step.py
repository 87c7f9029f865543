"""The decode step: a function of tensors with fixed shapes, which never reads a value on the host."""

from collections.abc import Sequence as Many
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from triton_omni.engines.decoder.paged import PagedCache
from triton_omni.engines.decoder.sampling import Filters, penalise, sample
from triton_omni.engines.decoder.sequence import Sequence
from triton_omni.engines.decoder.transformer import Transformer

_INTEGERS, _FLOATS = 5, 3  # columns before the page table, and before the random numbers


class Head(Protocol):
    """What a model makes of its final state: a token of text, or a frame of codes."""

    vocabulary: int
    stop_tokens: frozenset[int]
    draws: int  # tokens that one step samples

    def logits(self, hidden: Tensor) -> Tensor:
        """[batch, hidden] -> [batch, vocabulary], float32."""

    def complete(
        self, hidden: Tensor, first: Tensor, filters: Filters, uniform: Tensor
    ) -> tuple[Tensor, Tensor]:
        """From the first token [batch, 1]: all tokens [batch, draws], and the next input [batch, hidden]."""


class Inputs(NamedTuple):
    integers: Tensor  # [batch, 5 + pages]
    floats: Tensor  # [batch, 3 + draws]
    fed_rows: Tensor  # [batch, hidden]


class Outputs(NamedTuple):
    tokens: Tensor  # [batch, draws]
    tapped: Tensor  # [batch, hidden]


class DecodeStep:
    """Slot 0 belongs to nobody: rows that only pad a batch use it."""

    def __init__(
        self, model: Transformer, head: Head, cache: PagedCache, slots: int, tap: int | None
    ) -> None:
        self._model, self._head, self._cache, self._tap = model, head, cache, tap
        device = model.place.device
        self._next_rows = torch.zeros(slots + 1, model.hidden, device=device, dtype=model.place.dtype)
        self._seen = torch.zeros(slots + 1, head.vocabulary, device=device, dtype=torch.bool)
        self._stops = torch.tensor(sorted(head.stop_tokens), device=device, dtype=torch.long)

    def seat(self, sequence: Sequence) -> None:
        self._next_rows[sequence.slot] = sequence.prompt[sequence.prompt_length - 1 : sequence.prompt_length][
            0
        ]
        if sequence.sampling.repetition_penalty != 1:
            self._seen[sequence.slot] = False
            self._seen[sequence.slot, sequence.penalised] = True

    def inputs(self, sequences: Many[Sequence], batch: int, pages: int) -> Inputs:
        """Padded to `batch` rows and `pages` pages. Takes each sequence's random numbers and fed row."""
        integers = np.zeros((batch, _INTEGERS + pages), np.int64)
        floats = np.ones((batch, _FLOATS + self._head.draws), np.float32)
        fed_rows = self._next_rows.new_zeros(batch, self._model.hidden)
        for row, each in enumerate(sequences):
            sampling = each.sampling
            top_k = sampling.top_k if sampling.top_k > 0 else self._head.vocabulary
            must_go_on = each.generated < sampling.min_tokens
            values = [each.slot, each.computed, each.position, must_go_on, top_k, *each.pages]
            integers[row, : len(values)] = values
            floats[row, :_FLOATS] = sampling.temperature, sampling.top_p, sampling.repetition_penalty
            floats[row, _FLOATS:] = each.uniform(self._head.draws)
        if fed := [each.fed_row for each in sequences if each.fed_row is not None]:
            torch.stack(fed, out=fed_rows[: len(fed)])
        device = fed_rows.device
        return Inputs(torch.from_numpy(integers).to(device), torch.from_numpy(floats).to(device), fed_rows)

    def __call__(self, inputs: Inputs, width: int | None = None, penalised: bool = True) -> Outputs:
        """`width` (see `Filters`) and `penalised` let a batch skip what none of its requests asks for."""
        slots, past, positions, must_go_on, top_k = inputs.integers[:, :_INTEGERS].split(1, dim=1)
        temperature, top_p, penalty = inputs.floats[:, :_FLOATS].split(1, dim=1)
        uniform, slots = inputs.floats[:, _FLOATS:], slots.flatten()

        attend = self._cache.decoding(inputs.integers[:, _INTEGERS:], past)
        rows = self._next_rows[slots] + inputs.fed_rows
        hidden, tapped = self._model(rows, self._model.rope(positions.flatten()), attend, self._tap)

        logits = self._head.logits(hidden)
        if penalised:
            seen = self._seen[slots]
            logits = penalise(logits, seen, penalty)
        logits.index_copy_(1, self._stops, logits[:, self._stops].masked_fill_(must_go_on > 0, -torch.inf))
        filters = Filters(temperature, top_k, top_p, width)
        first = sample(logits, filters, uniform[:, :1])
        tokens, next_rows = self._head.complete(hidden, first, filters, uniform[:, 1:])

        # Last, so that a step that raised can be tried again.
        if penalised:
            self._seen.index_copy_(0, slots, seen.scatter_(1, first, True))
        self._next_rows.index_copy_(0, slots, next_rows)
        return Outputs(tokens, tapped)
