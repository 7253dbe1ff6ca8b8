"""Edges: what every run needs and few people read."""
