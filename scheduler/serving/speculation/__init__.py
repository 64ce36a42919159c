"""Guesses tokens, so that one step can commit several. Nothing here reads a clock."""
