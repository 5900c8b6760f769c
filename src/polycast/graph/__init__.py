"""The small graph that every model becomes, its function records, and its evaluation."""
