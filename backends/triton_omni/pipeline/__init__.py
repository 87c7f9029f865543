"""The pipeline file, its presets and checks, and the model repository built from it."""
