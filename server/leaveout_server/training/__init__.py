"""Real training, to check estimates against."""
