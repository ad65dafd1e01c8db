"""Blame for a value that was born outside the graphs. None of it runs before a fault."""
