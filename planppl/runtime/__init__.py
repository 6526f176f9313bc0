"""The runtime: particle batches, the tape, and the state machine that executes steps on them."""
