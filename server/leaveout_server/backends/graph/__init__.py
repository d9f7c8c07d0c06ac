"""Runs a model that is a list of ATen operators."""
