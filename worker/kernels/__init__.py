"""Lowers nodes to kernels: fusion, the choice of variant, and where activations live."""
