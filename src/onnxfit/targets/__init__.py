"""What devices take: profiles, the rules in them, partitioning, and repairs."""
