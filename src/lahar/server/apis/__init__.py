"""Thin adapters. Each turns its API's body into our request, and our deltas into its reply."""
