"""Reads CSV and similar delimited text, and infers its dialect and number format from its contents."""
