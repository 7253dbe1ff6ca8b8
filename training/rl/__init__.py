"""Reinforcement learning: sample, score, and hand the result to the step that every task takes."""
