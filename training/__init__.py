"""The step, the loop, objectives, optimizer and schedule, and metrics."""
