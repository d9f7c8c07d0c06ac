"""Locks that the client shares with a server in the same process."""

import threading

# torch's settings belong to the whole process. Hold this from changing one until it has been put back.
TORCH_SETTINGS = threading.RLock()
