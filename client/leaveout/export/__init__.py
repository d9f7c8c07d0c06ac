"""Turns models into graphs. Each exporter is imported on use, as it needs its own library."""
