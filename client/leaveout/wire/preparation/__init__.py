"""Turns raw rows into a model's inputs. The client does so for training rows, and the server for queries."""
