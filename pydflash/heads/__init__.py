"""The drafters' heads and trees, on arrays of any framework."""
