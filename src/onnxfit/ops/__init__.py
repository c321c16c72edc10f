"""Facts about operators, as tables and small readers. Nothing here edits a graph."""
