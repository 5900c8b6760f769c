"""A result as one list of instructions, read by every emitter, by the rounding analysis and by the
cost estimate, so that they cannot disagree."""
