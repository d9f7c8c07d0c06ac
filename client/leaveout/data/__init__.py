"""Reads rows: a user's object becomes chunks, a `Reader` makes `Rows` of those, and the spool joins them."""
