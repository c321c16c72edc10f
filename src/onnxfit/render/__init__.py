"""Terminal and HTML views of a report."""
