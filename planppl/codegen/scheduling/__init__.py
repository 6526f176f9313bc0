"""Instruction scheduling: orders the dataflow graph of a step as linear IR. `lowering` is the entry point."""
