"""Where Transposes go, and which layout the inputs and outputs have."""
