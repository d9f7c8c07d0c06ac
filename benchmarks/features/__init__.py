"""Every feature through every interface, beside the peers and the machine's limits."""
