"""The files that `--out` names, and what to ask a pipeline for to fill them."""

import os
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path

from triton_omni.protocol.errors import SetupError
from triton_omni_client import Description

SUFFIXES = {"audio": ".wav", "image": ".png", "video": ".mp4", "latents": ".npy"}


def files_by_modality(paths: Iterable[Path]) -> dict[str, Path]:
    """Refuses a file that could not be saved, before any work is spent."""
    files: dict[str, Path] = {}
    for path in paths:
        modality = next((name for name, suffix in SUFFIXES.items() if suffix == path.suffix.lower()), None)
        if modality is None:
            known = ", ".join(f"{suffix} for {name}" for name, suffix in SUFFIXES.items())
            raise SetupError(f"--out {path}: the suffix says what to make; use {known}")
        if modality in files:
            raise SetupError(f"--out {path}: {files[modality]} already takes the {modality}")
        _check_writable(path)
        files[modality] = path
    return files


def modalities_for(media: Collection[str], description: Description) -> list[str]:
    """Text too, unless the pipeline has none, or its picture is drawn from the prompt and not the reply."""
    writer, drawer = (stage_giving(modality, description) for modality in ("text", "image"))
    only_drawn = media and drawer and {stage_giving(each, description) for each in media} == {drawer}
    if media and (writer is None or (only_drawn and description.stages[str(drawer)]["from"] == writer)):
        return list(media)
    return ["text", *media]


def stage_giving(modality: str, description: Description) -> str | None:
    """A pipeline file names its stages freely."""
    return next((name for name, stage in description.stages.items() if modality in stage["gives"]), None)


def diffusion_stage(description: Description) -> str | None:
    return next((name for name, limits in description.limits.items() if "max_steps" in limits), None)


def _check_writable(path: Path) -> None:
    if path.is_dir():
        raise SetupError(f"--out {path}: that is a folder; name a file")
    if path.exists():
        if not os.access(path, os.W_OK):
            raise SetupError(f"--out {path}: the file is read-only")
        return
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise SetupError(f"--out {path}: cannot write in {path.parent} ({error.strerror})") from None
