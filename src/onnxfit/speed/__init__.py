"""Exact rewrites that make a float model faster: less work by algebra, and spellings for a blocked layout."""
