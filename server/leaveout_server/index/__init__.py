"""Training gradients: how they are held and scanned."""
