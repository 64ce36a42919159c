"""The process that owns one device and runs stages on it."""
