"""Every choice of a build, made in one place."""
