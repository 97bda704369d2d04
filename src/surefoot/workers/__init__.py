"""Workers own weights and KV, and run every forward pass from plain-data commands."""
