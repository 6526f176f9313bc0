"""The output of commands: result writers, tables, diagnostics and the progress bar."""
