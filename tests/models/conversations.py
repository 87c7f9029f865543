"""Conversations with files, as a client sends them and as transformers' processor reads them."""

import base64
from typing import NamedTuple

import numpy as np
import torch
import transformers

from tests import media
from tests.drawing import file_of


class Video(NamedTuple):
    frames: list
    sound: np.ndarray | None = None


PHOTO, WIDE = media.pictures(1, 128, 96)[0], media.pictures(1, 300, 70, seed=1)[0]
SPEECH, OTHER_SPEECH = media.noise(1.3), media.noise(2.2, seed=1)
# Each turn is a list of parts. The user's and the assistant's alternate.
CONVERSATIONS = {
    "text": [["What is up?"]],
    "audio": [[SPEECH, "What is this?"]],
    "image": [[PHOTO, "What is this?"]],
    "video": [[Video(media.pictures(4)), "What happens?"]],
    "video with sound": [[Video(media.pictures(6, seed=2), media.noise(3, seed=2)), "What happens?"]],
    "a short, wide video with sound": [[Video(media.pictures(2, 640, 40), media.noise(1, seed=3))]],
    "mixed": [
        ["Look: ", Video(media.pictures(2, seed=3), media.noise(1, seed=4)), " and ", PHOTO],
        ["I see it."],
        [SPEECH, WIDE, "And these?"],
        ["Those too."],
        [OTHER_SPEECH, "Again: ", PHOTO],
    ],
}


def _messages(turns, part):
    return [
        {"role": "assistant", "content": turn[0]}
        if number % 2
        else {"role": "user", "content": [*map(part, turn)]}
        for number, turn in enumerate(turns)
    ]


def _kind(part):
    return {str: "text", np.ndarray: "audio", Video: "video"}.get(type(part), "image")


def openai_messages(turns):
    def part(value):
        if (kind := _kind(value)) == "text":
            return {"type": "text", "text": value}
        if kind == "audio":
            data = base64.b64encode(media.wav(value)).decode()
            return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
        file = file_of(value) if kind == "image" else media.film(value.frames, sound=value.sound)
        return {
            "type": f"{kind}_url",
            f"{kind}_url": {"url": f"data:;base64,{base64.b64encode(file).decode()}"},
        }

    return _messages(turns, part)


class _FrameByFrame:
    """transformers' processor for video needs torchvision. Its one for images does the same to each frame."""

    merge_size = temporal_patch_size = 2

    def __init__(self, images):
        self._images = images

    def __call__(self, videos, size, **_):
        values, grids = [], []
        for frames in videos:
            read = self._images(list(frames), size=size, return_tensors="pt")
            patches = read.pixel_values.view(len(frames) // 2, 2, -1, 3, 2, self._images.patch_size**2)
            values.append(patches[:, :, :, :, 0].permute(0, 2, 3, 1, 4).flatten(2).flatten(0, 1))
            grids.append([len(frames) // 2, *read.image_grid_thw[0, 1:]])
        return {"pixel_values_videos": torch.cat(values), "video_grid_thw": torch.tensor(grids)}


def model_inputs(folder, processor_name, turns, system_prompt=None):
    """For `generate`."""
    whole = getattr(transformers, processor_name)
    loose = {"check_argument_for_proper_class": lambda *_: None}
    loose["prepare_inputs_layout"] = lambda _, images, text, videos, audio, **__: (
        images,
        [text],
        videos,
        audio,
    )
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    mels = transformers.WhisperFeatureExtractor.from_pretrained(folder, chunk_length=5)
    processor = type(processor_name, (whole,), loose)(images, _FrameByFrame(images), mels, tokenizer)

    messages = _messages(turns, lambda part: {"type": _kind(part), "text": part})
    if system_prompt:
        messages.insert(0, {"role": "system", "content": system_prompt})
    parts = [part for turn in turns for part in turn]
    videos = [part for part in parts if _kind(part) == "video"]
    sounding = any(video.sound is not None for video in videos)
    sounds = [part for part in parts if _kind(part) == "audio" or (sounding and _kind(part) == "video")]
    owners = iter(range(len(videos)))
    pairing = {
        "audio_from_video_indices": [next(owners) if _kind(part) == "video" else None for part in sounds],
        "load_audio_from_video": sounding,
    }
    if transformers.__version__.startswith("5.19."):  # vLLM's
        pairing = {"use_audio_in_video": sounding}
    inputs = processor(
        text=tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False),
        images=[part for part in parts if _kind(part) == "image"] or None,
        videos=[video.frames for video in videos] or None,
        audio=[getattr(part, "sound", part).astype(np.float32) / 32768 for part in sounds] or None,
        **pairing,
        fps=2,
        return_tensors="pt",
    )
    return dict(inputs) | {"use_audio_in_video": sounding}
