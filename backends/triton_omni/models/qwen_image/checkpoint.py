"""Which components of the one pipeline each stage downloads."""

from collections.abc import Sequence
from pathlib import Path

from triton_omni.engines.hub import fetch_components

MAX_CAPTION = 1024  # tokens


def fetch_part(components: Sequence[str], model: str) -> Path:
    return fetch_components(model, ["QwenImagePipeline"], components)


def write_tiny(folder: Path) -> None:
    from triton_omni.models.qwen_image.tiny import tiny_pipeline  # late: its imports take seconds

    tiny_pipeline(folder).save_pretrained(folder)
