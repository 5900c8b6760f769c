"""`approximate` for small chips: the cheapest int32 form, a flash budget and monotone results."""
