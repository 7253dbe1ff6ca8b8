"""Weights and run state to and from disk: load, save, resume, export."""
