"""Which components of the one pipeline each stage downloads."""

from collections.abc import Sequence
from pathlib import Path

from triton_omni.engines.hub import fetch_components

MAX_CAPTION = 512  # tokens


def fetch_part(components: Sequence[str], model: str) -> Path:
    return fetch_components(model, ["ZImagePipeline"], components)


def write_tiny(folder: Path) -> None:
    from triton_omni.models.z_image.tiny import tiny_pipeline  # late: its imports take seconds

    tiny_pipeline(folder).save_pretrained(folder)
