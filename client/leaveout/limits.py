"""Limits that the client and the server share."""

LARGEST_REQUEST_BYTES = 256 * 2**20
