"""Iterative solvers, which know nothing of models."""
