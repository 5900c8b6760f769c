"""`approximate`: choose coordinates, split a region into pieces, fit each piece and prove it."""
