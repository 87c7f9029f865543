"""`spans: device`, which on a CPU takes the same way through DLPack and Triton's tensors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.media import noise, wav
from tests.servers import serve
from triton_omni.pipeline.file import PRESETS
from triton_omni.pipeline.spec import Pipeline, StageSpec
from triton_omni.triton.server import pool_flags
from triton_omni_client import OmniClient

SPOKEN = {
    "modalities": ["audio"],
    "max_tokens": 4,
    "stages": {"talker": {"max_tokens": 8, "ignore_eos": True}},
}


def hear(server):
    """Each request comes twice, so that its states also come from the thinker's cache."""
    with OmniClient(server.url) as client, ThreadPoolExecutor(4) as pool:

        def ask(seed):
            return client.generate("Why? " * 40 * seed, audio=wav(noise(1, seed)), seed=seed, **SPOKEN)

        return [reply.audio.samples for reply in pool.map(ask, [0, 1, 2, 3] * 2)]


def test_speech_is_the_same_as_through_host_memory(tmp_path, tiny_omni25, omni25_server):
    (file := tmp_path / "pipeline.yaml").write_text(f"spans: device\n{PRESETS['qwen2.5-omni'].read_text()}")
    with serve(tmp_path, file, "--model", tiny_omni25) as server:
        for ours, expected in zip(hear(server), hear(omni25_server), strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_only_a_thinkers_gpu_gets_a_larger_pool():
    thinker, talker = StageSpec("qwen3_omni.thinker", gpus=[2]), StageSpec("qwen3_omni.talker", gpus=[3])
    stages = {"thinker": thinker, "talker": talker}
    assert pool_flags(Pipeline(stages, spans="device")) == ["--cuda-memory-pool-byte-size=2:536870912"]
    assert pool_flags(Pipeline(stages)) == pool_flags(Pipeline(stages, spans="device").on_cpu()) == []
