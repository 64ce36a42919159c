"""Models that turn a text into a vector, or a query and a document into a score."""
