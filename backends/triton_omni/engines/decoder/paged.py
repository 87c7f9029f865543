"""Keys and values in pages, which sequences take as they grow."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triton_omni.engines.decoder.attention import Attend, additive, attention
from triton_omni.engines.decoder.transformer import Transformer

PAGE = 16  # tokens


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class PagedCache:
    """Page 0 belongs to nobody: padding reads and writes it."""

    def __init__(self, model: Transformer, tokens: int) -> None:
        self.capacity = pages_for(tokens)
        self._place = model.place
        shape = (len(model.layers), self.capacity + 1, PAGE, *model.kv_shape)
        self._memory = torch.empty(shape, device=self._place.device, dtype=self._place.dtype)
        self._memory[:, 0] = 0
        self._pages = self._memory.unbind()
        self._rows = self._memory.flatten(1, 2).unbind()
        # Last in, first out: a CPU then commits only the memory that was ever in use at once.
        self._free = list(range(self.capacity, 0, -1))

    def grow(self, pages: list[int], tokens: int) -> None:
        if taken := [self._free.pop() for _ in range(pages_for(tokens) - len(pages))]:
            # A mask hides what a page held before, unless that was NaN.
            self._memory[:, taken] = 0
            pages += taken

    def release(self, pages: list[int]) -> None:
        self._free += pages
        pages.clear()

    def decoding(self, tables: Tensor, past: Tensor) -> Attend:
        """One new token for each sequence. tables [batch, pages]; past [batch, 1], the tokens before it."""
        batch, length = len(tables), tables.shape[1] * PAGE
        targets = (tables.gather(1, past // PAGE) * PAGE + past % PAGE).flatten()
        visible = torch.arange(length, device=past.device) <= past
        mask = additive(visible.view(batch, 1, 1, length), self._place.dtype)
        pages = tables.flatten()

        def attend(layer: int, queries: Tensor, kv: Tensor) -> Tensor:
            self._rows[layer].index_copy_(0, targets, kv)
            context = self._pages[layer].index_select(0, pages)
            return attention(queries, context.view(batch, length, *kv.shape[1:]), mask)

        return attend

    def prefilling(self, chunks: Sequence[tuple[list[int], int, int]]) -> Attend:
        """Chunks of several prompts, one after another: the pages, start and end of each."""
        device = self._place.device
        tables, masks, places = [], [], []
        for pages, start, end in chunks:
            table, new = torch.tensor(pages, device=device), torch.arange(start, end, device=device)
            visible = torch.arange(len(pages) * PAGE, device=device) <= new[:, None]
            tables.append(table)
            masks.append(additive(visible[None, None], self._place.dtype))
            places.append(table[new // PAGE] * PAGE + new % PAGE)
        targets, sizes = torch.cat(places), [end - start for _, start, end in chunks]

        def attend(layer: int, queries: Tensor, kv: Tensor) -> Tensor:
            self._rows[layer].index_copy_(0, targets, kv)
            return torch.cat(
                [
                    attention(part, self._pages[layer].index_select(0, table).flatten(0, 1)[None], mask)
                    for part, table, mask in zip(queries.split(sizes), tables, masks, strict=True)
                ]
            )

        return attend
