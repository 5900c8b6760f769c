"""Exact Taylor polynomials.

`strategies` chooses how to expand a graph, and `forward` and `backward` turn that into a list of
`operations`. On the CPU, `lowering` assembles them into a program that `kernels` run in one
compiled call; on a GPU, `cuda` launches them. `plan` keeps the result for reuse, and repairs the
centres that lie on a kink or near a removable singularity.
"""
