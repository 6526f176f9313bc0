"""Inference on rows that arrive incrementally: rollback after a failed row, and the adaptive strategies."""
