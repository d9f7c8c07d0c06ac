"""Several processes on one model: rank 0 serves, and the others work on their shares of the rows."""
