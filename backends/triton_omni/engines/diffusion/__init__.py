"""Denoising a step at a time, so that requests join, share a batch, and leave between steps."""
