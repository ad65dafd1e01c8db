"""From a fired probe to the place where the value was born."""
