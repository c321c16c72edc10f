"""The order of work for each command: preparation, passes, verification and rollback."""
