"""Written by `triton-omni build`. config.pbtxt and pipeline.yaml say what this model does."""

from triton_omni.triton.entry import TritonPythonModel

__all__ = ["TritonPythonModel"]
