"""Where results go: the formats, resuming, and drawings."""
