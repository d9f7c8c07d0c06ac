"""The connection, retries, and the requests and replies that pass over it."""
