"""Circuits, vtrees and binary decision diagrams, and the exact algorithms on them."""
