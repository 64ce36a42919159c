"""The scheduler's clients: one for trio, and a blocking one on top of it."""
