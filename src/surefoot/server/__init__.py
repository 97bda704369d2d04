"""HTTP: one module per protocol, each a thin translation into one internal request."""
