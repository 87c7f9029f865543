"""The server beside plain transformers scripts. Run `python -m benchmarks` in the checkout."""
