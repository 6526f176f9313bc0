"""Tests of the standard library in stdlib/."""
