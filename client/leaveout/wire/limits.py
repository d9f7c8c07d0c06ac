"""Limits that the client and the server share."""

LARGEST_REQUEST_BYTES = 256 * 2**20
MOST_QUERIES = 2**20  # in one request
MOST_ROW_ELEMENTS = 2**28  # in one input of one row
RETRY_AFTER = "retry-after-ms"  # the trailer of a call that was turned away
