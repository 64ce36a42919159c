"""The OpenAI API, as a client of the scheduler in whose loop it runs."""
