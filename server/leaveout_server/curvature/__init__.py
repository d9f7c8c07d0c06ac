"""The training objective, its curvature and the solvers."""
