"""The server beside plain transformers and Diffusers scripts. Run `python -m benchmarks` in the checkout."""
