"""Kernels in OpenAI's Triton language, for steps so small that launches and not arithmetic are their cost.

Each stands in for a few lines of torch beside its caller, which are its reference and run wherever
`Placement.fused` is false.
"""

from importlib.util import find_spec

if find_spec("triton"):
    from triton_omni.engines.kernels.attention import attend
    from triton_omni.engines.kernels.experts import experts, route
    from triton_omni.engines.kernels.product import product
    from triton_omni.engines.kernels.sampling import sample
    from triton_omni.engines.kernels.snake import snake

__all__ = ["attend", "experts", "product", "route", "sample", "snake"]
