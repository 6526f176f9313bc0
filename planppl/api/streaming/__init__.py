"""Streams: filters that consume rows as they arrive, and whose state can be saved and resumed."""
