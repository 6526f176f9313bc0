"""Hosts the tracer on concrete particles: caches traced steps, loads their data and tracks their cost."""
