import pytest


@pytest.fixture(scope="session")
def tiny_omni25(tmp_path_factory):
    from triton_omni.models.qwen2_5_omni.checkpoint import write_tiny

    folder = tmp_path_factory.mktemp("models") / "qwen2.5 小"
    write_tiny(folder)
    return folder
