"""Text-only chat models in the style of Llama and Qwen."""

from triton_omni.protocol.kinds import Kind
from triton_omni.protocol.params import ThinkerParams

KINDS = {
    "thinker": Kind(
        f"{__name__}.thinker",
        ThinkerParams,
        gives=frozenset({"text"}),
        takes=frozenset({"transcript"}),
        inputs=frozenset({"text"}),
        early=frozenset({"text"}),
    ),
}
