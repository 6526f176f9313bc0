"""The tracer's data model: program values, the program state and its shape, and the trace of one step."""
