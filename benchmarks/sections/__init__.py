"""One module for each table. Its `run(job, line)` compiles, awaits its turn and measures."""
