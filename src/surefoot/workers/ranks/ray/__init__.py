"""The `ray` executor. Ray only places and starts the followers; rank 0 commands them directly."""
