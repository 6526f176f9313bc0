"""Identifies the format of a file, decodes text, and reads JSON Lines, Parquet and Excel."""
