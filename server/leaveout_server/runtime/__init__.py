"""Loaded models, builds, scheduling and device memory."""
