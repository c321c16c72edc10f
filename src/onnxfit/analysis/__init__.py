"""What a model costs: work, bytes and memory."""
