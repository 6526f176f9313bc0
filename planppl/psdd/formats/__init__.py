"""Readers and writers of model files, constraint files and tables of bits."""
