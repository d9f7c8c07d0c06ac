"""Running a registered graph: operators, losses, per-row gradients and passes over rows."""
