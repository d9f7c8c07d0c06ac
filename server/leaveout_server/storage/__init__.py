"""The store (files) and the cache (Redis)."""
