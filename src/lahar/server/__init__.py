"""The HTTP front end: a process of its own, and a client of the scheduler like any other."""
