"""How a model's process shares the cores."""

import math
import os
from contextlib import suppress
from pathlib import Path

from triton_omni.pipeline.spec import StageSpec


def share_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> None:
    """Before torch is imported."""
    # torch counts the node's cores, and a container that runs a thread on each is throttled.
    with suppress(OSError, ValueError):
        quota, period = map(int, quota_file.read_text().split())
        if (cores := math.ceil(quota / period)) < len(os.sched_getaffinity(0)):
            os.environ.setdefault("OMP_NUM_THREADS", str(cores))


def limit_spinning(stage: StageSpec) -> None:
    """Before torch is imported. By default OpenMP's idle threads spin for milliseconds, and starve others."""
    # These do all their work through OpenMP, and would lose half their speed waking its threads.
    all_in_openmp = stage.engine == "vllm" or stage.kind.endswith(".diffusion")
    os.environ.setdefault("GOMP_SPINCOUNT", "30000" if all_in_openmp else "3000")
