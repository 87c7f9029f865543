"""Whether a stage on another machine runs this pipeline's model."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from triton_omni.pipeline.spec import Pipeline
from triton_omni.protocol.messages import Identity

_WEIGHTS = (".safetensors", ".onnx")
_SAMPLES, _SAMPLE_BYTES = 16, 4096


def identity_of(pipeline: Pipeline, stage: str) -> Identity:
    model, files = pipeline.model_of(stage), {}
    path = Path(os.fsdecode(model.encode(errors="surrogateescape")))  # the stub's file names are ASCII
    if path.is_absolute():
        for file in [path] if path.is_file() else [*path.glob("*"), *path.glob("*/*")]:
            if file.suffix in _WEIGHTS or file.name == "config.json":
                with suppress(OSError):
                    files[os.fsencode(file.relative_to(path)).decode(errors="replace")] = _fingerprint(file)
    spec = pipeline.stages[stage]
    return Identity(spec.kind, model, files, len(spec.placement))


def _fingerprint(file: Path) -> str:
    """Of samples, since reading a whole checkpoint would take as long as loading it."""
    digest = hashlib.sha256(str(size := file.stat().st_size).encode())
    with file.open("rb") as opened:
        for number in range(_SAMPLES):
            opened.seek(size * number // _SAMPLES)
            digest.update(opened.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def difference(ours: Identity, theirs: Identity) -> str | None:
    """Folders are compared by the files that both have, wherever they lie. Otherwise names are."""
    if theirs.kind != ours.kind:
        return f"it is a {theirs.kind}, not a {ours.kind}"
    shared = ours.files.keys() & theirs.files.keys()
    if any(ours.files[name] != theirs.files[name] for name in shared):
        return f"it runs another model: its {theirs.model} differs from {ours.model} here"
    weights = any(not name.endswith(".json") for name in shared)
    if not weights and theirs.model != ours.model:
        return f"it runs another model: {theirs.model}, not {ours.model}"
    return None
