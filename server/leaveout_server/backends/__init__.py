"""The ways to run a model. Each fulfils the protocols of `model`."""
