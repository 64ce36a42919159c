"""Cuts a graph into stages and places them on workers. Nothing here does I/O."""
