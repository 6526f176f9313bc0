"""The objects that a run returns, and their conversion to data frames, ArviZ, HTML and plots."""
