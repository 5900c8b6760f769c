"""The compiled arithmetic of Taylor models: one rule for each kind of node, on one cell."""
