"""Reads users' rows, in whatever form they come."""
