"""Options: each is imported only by a run that uses it."""
