"""The saved-state file. No other package knows the strings of its format."""
