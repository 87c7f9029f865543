"""These tests run in .venv-vllm. The servers of the other tests are here again, with `engine: vllm`."""

from pathlib import Path

import pytest

from tests.servers import bare
from tests.vllm.pressure import TIGHT
from triton_omni.engines.vllm import release

collect_ignore_glob = [] if release.installed() else ["*"]


def pytest_collection_modifyitems(items):
    # Once vLLM has run in this process, it has changed torch and the environment that servers inherit.
    items.sort(key=lambda item: item.path == Path(__file__).with_name("test_engine.py"))


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("vllm")))
        patch.setenv("VLLM_LOG_STATS_INTERVAL", "0.000001")
        # Even when told to be eager, vLLM compiles a few small functions of its own, in each process.
        patch.setenv("TORCHDYNAMO_DISABLE", "1")
        yield


def on_vllm(preset, model, folder):
    arguments = [f"--set=thinker.{key}={value}" for key, value in TIGHT.items()]
    with bare(folder, [preset, f"--model={model}", *arguments]) as server:
        yield server


@pytest.fixture(scope="module")
def omni_server(tiny_omni, tmp_path_factory):
    yield from on_vllm("qwen3-omni", tiny_omni, tmp_path_factory.mktemp("omni"))


@pytest.fixture(scope="module")
def omni25_server(tiny_omni25, tmp_path_factory):
    yield from on_vllm("qwen2.5-omni", tiny_omni25, tmp_path_factory.mktemp("omni25"))
