"""Process group, device mesh, sharding, sequence exchange and determinism."""
