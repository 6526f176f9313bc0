"""Evaluates models on data: backtests of their forecasts, and comparisons of their evidence."""
