"""From files to batches, on the host. Nothing here imports JAX, so worker processes start quickly."""
