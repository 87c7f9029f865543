import os

import pytest

from triton_omni.triton.threads import share_cores


@pytest.mark.parametrize(("quota", "threads"), [("250000", "3"), ("max", None), ("9900000", None)])
def test_threads_keep_within_a_containers_quota(tmp_path, monkeypatch, quota, threads):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    (file := tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    share_cores(file)
    assert os.environ.get("OMP_NUM_THREADS") == threads
