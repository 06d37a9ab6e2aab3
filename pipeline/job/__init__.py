"""One detection job, from sources to written results."""
