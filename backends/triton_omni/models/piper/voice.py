"""A Piper voice: text to phonemes, phonemes to latent frames, frames to samples."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from piper import PiperConfig, PiperVoice

from triton_omni.models.piper import graph
from triton_omni.models.piper.cutter import Ending, Piece
from triton_omni.models.piper.english import spell_out
from triton_omni.protocol.errors import SetupError

Floats = NDArray[np.float32]

# Frames on each side that reach a sample, in the widest of Piper's vocoders ("high").
_CONTEXT = 14
# The encoder's cost grows with the square of this, and a few digits can be many phonemes.
_MOST_PHONEMES = 400
_NOISE_LENGTH = 65537  # a prime, so that reading it in a circle lines up with no tensor's rows
_THREADS = 2  # faster than 1, even on two cores with a thinker at work on both


class Network:
    """One .onnx file, which may have several speakers."""

    def __init__(self, file: Path) -> None:
        self.config = PiperConfig.from_dict(json.loads(Path(f"{file}.json").read_bytes()))
        model = onnx.load(file)
        self.draws = graph.take_noise_as_input(model)
        self.encoder, self.vocoder = map(_session, graph.split(model))
        self.phonemizer = PiperVoice(self.encoder, self.config)


@dataclass(frozen=True)
class Voice:
    network: Network
    speaker: int

    @property
    def sample_rate(self) -> int:
        return self.network.config.sample_rate

    @property
    def frame_samples(self) -> int:
        return self.network.config.hop_length

    def phonemes(self, piece: Piece) -> Iterator[list[str]]:
        """The piece's phonemes, in runs that the encoder takes at once: nearly always one."""
        config = self.network.config
        text = spell_out(piece.text) if config.espeak_voice.startswith("en") else piece.text
        phonemes: list[str] = []
        for sentence in self.network.phonemizer.phonemize(text):
            # The cutter knows where sentences end. espeak also ends one after each initial.
            if phonemes and phonemes[-1] == ".":
                phonemes.pop()
            phonemes += [" "] * bool(phonemes) + [each for each in sentence if each in config.phoneme_id_map]
        while phonemes and phonemes[-1] == " ":
            phonemes.pop()
        if not any(char.isalpha() for phoneme in phonemes for char in phoneme):
            return
        # Voices are trained on text that ends in a mark, and clip the last word without one.
        mark = "." if piece.ending is Ending.SENTENCE else ","
        if phonemes[-1] not in ".,;:!?" and mark in config.phoneme_id_map:
            phonemes.append(mark)
        while len(phonemes) > _MOST_PHONEMES:
            spaces = (i for i in range(_MOST_PHONEMES - 1, _MOST_PHONEMES // 2, -1) if phonemes[i] == " ")
            end = next(spaces, _MOST_PHONEMES // 2)
            yield phonemes[:end]
            phonemes = phonemes[end:]
        yield phonemes

    def encode(self, phonemes: list[str], speed: float, random: np.random.Generator) -> Floats:
        """Latents: [1, channels, frames]."""
        network, config = self.network, self.network.config
        ids = network.phonemizer.phonemes_to_ids(phonemes)
        scales = [config.noise_scale, config.length_scale / speed, config.noise_w_scale]
        inputs = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array(scales, np.float32),
            graph.NOISE: random.standard_normal((network.draws, _NOISE_LENGTH), np.float32),
        }
        return network.encoder.run(None, inputs | self._speaker_input())[0]

    def decode(self, latents: Floats, start: int, end: int) -> Floats:
        """The samples of frames `[start, end)`, as one decode of all frames would give them."""
        first = max(start - _CONTEXT, 0)
        inputs = {graph.LATENTS: latents[:, :, first : end + _CONTEXT]}
        samples = self.network.vocoder.run(None, inputs | self._speaker_input())[0].reshape(-1)
        return samples[(start - first) * self.frame_samples : (end - first) * self.frame_samples].clip(-1, 1)

    def _speaker_input(self) -> dict[str, NDArray[np.int64]]:
        return {"sid": np.array([self.speaker], np.int64)} if self.network.config.num_speakers > 1 else {}


def load_voices(files: Sequence[Path]) -> dict[str, Voice]:
    """Warm voices by name. The first is the default."""
    voices: dict[str, Voice] = {}
    for file in files:
        try:
            network = Network(file)
            voice = voices[file.stem] = Voice(network, network.config.default_speaker_id)
            for phonemes in voice.phonemes(Piece("This warms the voice up.", Ending.SENTENCE)):
                latents = voice.encode(phonemes, 1.0, np.random.default_rng(0))
                voice.decode(latents, 0, latents.shape[-1])
        except Exception as error:
            raise SetupError(
                f"{file} does not load as a Piper voice ({type(error).__name__}: {error}); "
                "download it and its .json again, or choose another voice"
            ) from error
        prefix = f"{file.stem}/" if len(files) > 1 else ""
        for name, speaker in network.config.speaker_id_map.items():
            voices[prefix + name] = Voice(network, speaker)
    return voices


def _session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _THREADS
    # A thread that spins while it waits takes a core from the thinker.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # No two inputs have the same length, so a memory plan for each would only pile up.
    options.enable_mem_pattern = False
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
