"""A persistent Mosaic GPU matmul for Hopper, with a JAX function as its epilogue.

It knows arrays and a `KernelConfig`, and nothing of jppl. Only `config` imports without Pallas.
"""
