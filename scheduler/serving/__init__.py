"""Loaded graphs: their requests, KV pages and steps."""
