"""The server beside plain transformers and Diffusers scripts. Run `python -m benchmarks` in the checkout."""

import triton_omni.models.piper  # noqa: F401 - before a baseline imports ONNX Runtime
