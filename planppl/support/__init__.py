"""Utilities that several layers share: file output, option validation and process settings."""
