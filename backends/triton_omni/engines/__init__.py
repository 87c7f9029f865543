"""Scheduling and speed, for any model family."""
