"""Tests of the programs and scripts in examples/."""
