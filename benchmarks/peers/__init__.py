"""One adapter for each peer. They run in an environment of their own, through `harness.peer`."""
