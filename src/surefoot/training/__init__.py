"""Trains an EAGLE-3 draft head on the answers of its target."""
