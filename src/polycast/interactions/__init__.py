"""Models as multilinear polynomials over features that are present or absent."""
