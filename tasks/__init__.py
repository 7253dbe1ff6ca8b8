"""Entry scripts, and the `isotrain` command."""
