import pytest
from hypothesis import settings

from tests.servers import serve

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_omni(tmp_path_factory):
    from triton_omni.models.qwen3_omni.tiny import write_omni

    # Triton's stub has ASCII file names, so every test on this model also tests a name that is not.
    folder = tmp_path_factory.mktemp("models") / "modèle 小"
    write_omni(folder)
    return folder


@pytest.fixture(scope="session")
def omni_server(tiny_omni, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("omni"), "qwen3-omni", "--model", tiny_omni) as server:
        yield server


@pytest.fixture(scope="session")
def voice_server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("voice"), "voice") as server:
        yield server
