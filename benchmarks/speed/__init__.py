"""Every feature's speed, beside the peers and the machine's limits."""
