"""Passes over rows: batches, seeded draws and saved progress."""
