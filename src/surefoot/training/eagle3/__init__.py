"""The EAGLE-3 head in training: its network, initialization, loss, optimizer and export."""
