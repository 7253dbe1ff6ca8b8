"""Files to batches. This package is told its rank and the number of ranks, and never talks to other ranks."""
