"""Turns the weighted particles of a run into what users see: summaries, quantiles and joint draws."""
