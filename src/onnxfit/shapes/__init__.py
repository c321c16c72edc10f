"""Type and shape inference, one node at a time, so that it keeps up with each edit."""
