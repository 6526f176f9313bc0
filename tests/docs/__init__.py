"""Tests that execute the code blocks of the README and the manual."""
