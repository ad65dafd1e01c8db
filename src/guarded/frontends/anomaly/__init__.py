"""Exact blame for eager code: look at the result of every operator as it runs."""
