"""Command-line cases whose expected results were computed without planppl."""
