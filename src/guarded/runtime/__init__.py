"""Gathers the records of all front ends in one queue, and acts on them at safe points."""
