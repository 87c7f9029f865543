"""The `triton-omni` command."""
