"""The questions: influence, leave-one-out and groups."""
