"""Save a fault with what it takes to see it again, and open it on another machine."""
