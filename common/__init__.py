"""What every folder uses: errors, logs, secrets, seeds, the metrics file, and finding users' code and models."""
