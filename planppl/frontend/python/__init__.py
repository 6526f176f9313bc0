"""Models that are written as Python functions: their extraction from live objects, or from a file's text."""
