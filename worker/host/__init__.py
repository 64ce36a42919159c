"""Every op in NumPy: the `cpu_host` domain, `--device cpu`, and the oracle of the kernels."""
