"""The server side of triton-omni. Only `triton_omni.triton.entry` is public."""
