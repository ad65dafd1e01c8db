"""What is kept of each run of a graph: its verdict, and what a replay would need."""
