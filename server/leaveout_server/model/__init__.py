"""What a back end provides: outputs and per-row gradients. Also losses, measures and tasks."""
