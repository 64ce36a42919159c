"""The service that places graphs on workers and drives their steps."""
