"""From bytes to rows: finding files, and reading each kind of them in chunks."""
