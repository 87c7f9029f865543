"""Finding a model's files: in a folder, in the Hugging Face cache, or else on the hub."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download

from triton_omni.protocol.errors import SetupError

INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_SMALL_FILES = ("*.json", "*.txt", "*.jinja", "tokenizer.model")


def fetch_files(model: str, patterns: Sequence[str], complete: Callable[[Path], bool]) -> Path:
    """The model's folder. The hub is asked only if the cached folder is not `complete`."""
    if Path(model).is_absolute():
        if not Path(model).is_dir():
            raise SetupError(f"there is no folder {model}")
        return Path(model)
    with suppress(Exception):
        cached = Path(snapshot_download(model, allow_patterns=list(patterns), local_files_only=True))
        if complete(cached):
            return cached
    try:
        return Path(snapshot_download(model, allow_patterns=list(patterns)))
    except Exception as error:
        raise not_on_hub(model, error) from error


def not_on_hub(model: str, error: Exception) -> SetupError:
    cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
    return SetupError(
        f"{model!r} is not a folder, and Hugging Face did not give it ({cause}); check the name and "
        "the network, and set HF_TOKEN for a gated model"
    )


def fetch_components(model: str, class_names: Sequence[str], components: Sequence[str]) -> Path:
    """A Diffusers pipeline's folder, with only these components."""

    def whole(folder: Path) -> bool:
        return all(_has_weights(folder / name) for name in components)

    folder = fetch_files(model, _SMALL_FILES, whole)
    try:
        found = json.loads((folder / "model_index.json").read_bytes()).get("_class_name")
    except (OSError, ValueError) as error:
        raise SetupError(f"{model} is not a Diffusers pipeline: no readable model_index.json") from error
    if found not in class_names:
        raise SetupError(
            f"{model} is a {found}, and this stage runs a {class_names[0]}; try the preset `diffusers`"
        )
    folder = fetch_files(model, [f"{name}/*.safetensors" for name in components], whole)
    if not whole(folder):
        raise SetupError(f"{model} lacks the safetensors weights of its {' or '.join(components)}")
    return folder


def _has_weights(folder: Path) -> bool:
    if index := next(folder.glob("*.safetensors.index.json"), None):
        return all(
            (folder / name).is_file() for name in json.loads(index.read_bytes())["weight_map"].values()
        )
    return any(folder.glob("*.safetensors"))


def fetch_adapter(source: str) -> Path:
    """A LoRA's file, from a path, a folder or a Hugging Face id, which may go on with the file's name."""
    if Path(source).is_absolute():
        if Path(source).is_file():
            return Path(source)
        if not Path(source).exists():
            raise SetupError(f"there is no file {source}")
        model, pattern = source, "*.safetensors"
    else:
        parts = source.split("/")
        model, pattern = "/".join(parts[:2]), "/".join(parts[2:]) or "*.safetensors"
    files = sorted(fetch_files(model, [pattern], lambda folder: any(folder.glob(pattern))).glob(pattern))
    if len(files) != 1:
        raise SetupError(
            f"{source} holds {len(files)} safetensors files; name one, as in {model}/NAME.safetensors"
        )
    return files[0]


def fetch_checkpoint(model: str, model_types: Sequence[str], prefixes: tuple[str, ...] = ("",)) -> Path:
    """A transformers checkpoint with the shards that hold the tensors under `prefixes`."""

    def has_shards(folder: Path) -> bool:
        return all((folder / name).is_file() for name in shards(folder, prefixes))

    # Shards come last, so where they are whole, the small files are too.
    folder = fetch_files(model, _SMALL_FILES, has_shards)
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"{model} has no readable config.json ({error})") from error
    if config.get("model_type") not in model_types:
        raise SetupError(
            f"{model} is a {config.get('model_type')!r} model; this stage runs {', '.join(model_types)}"
        )
    if config.get("quantization_config"):
        raise SetupError(f"{model} is quantized; use the checkpoint that it was made from")
    folder = fetch_files(model, shards(folder, prefixes), has_shards)
    if not has_shards(folder):
        raise SetupError(f"{model} lacks its weights ({', '.join(shards(folder, prefixes))})")
    return folder


def shards(folder: Path, prefixes: tuple[str, ...]) -> list[str]:
    if not (folder / INDEX).is_file():
        return [_SINGLE]
    files = json.loads((folder / INDEX).read_bytes())["weight_map"]
    return sorted({file for tensor, file in files.items() if tensor.startswith(prefixes)})
