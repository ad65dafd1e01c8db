"""What happens around a running graph: recording it, and acting on its verdict at a safe point."""
