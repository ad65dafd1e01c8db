"""Mark the non-finite results of operators as they run, and describe where one was born."""
