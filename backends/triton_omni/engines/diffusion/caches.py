"""Diffusers' step caches, with a state of its own for each run."""

from collections.abc import Iterable
from typing import Any

import msgspec
from diffusers import hooks
from diffusers.hooks.hooks import CacheContext, StateManager
from torch.nn import Module

from triton_omni.protocol.diffusion import FirstBlockCache, TaylorSeerCache
from triton_omni.protocol.errors import SetupError


class StepCache:
    def __init__(self, denoisers: Iterable[Module], cache: FirstBlockCache | TaylorSeerCache) -> None:
        self._managers: set[Any] = set()
        settings = msgspec.structs.asdict(cache)
        for denoiser in denoisers:
            try:
                if isinstance(cache, FirstBlockCache):
                    hooks.apply_first_block_cache(denoiser, hooks.FirstBlockCacheConfig(**settings))
                else:
                    hooks.apply_taylorseer_cache(denoiser, hooks.TaylorSeerCacheConfig(**settings))
            except (ValueError, IndexError) as error:
                raise SetupError(f"cache: Diffusers cannot cache a {type(denoiser).__name__}") from error
            registries = [getattr(module, "_diffusers_hook", None) for module in denoiser.modules()]
            fields = [vars(hook) for registry in registries if registry for hook in registry.hooks.values()]
            self._managers |= {
                value for each in fields for value in each.values() if type(value) is StateManager
            }
        if not self._managers:
            raise SetupError("cache: Diffusers has no such cache for this model; try another type")

    def select(self, state: dict[int, Any]) -> None:
        # Diffusers names states, but can only drop them all at once. So each run brings the whole store.
        for manager in self._managers:
            manager._state_cache = state.setdefault(id(manager), {})
            manager.set_context(CacheContext("run"))
