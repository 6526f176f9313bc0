"""The inference methods, their dispatch, and forward simulation."""
