"""Copies of training state, and how they are put back when a step is skipped."""
