"""Runs the engine in a child process, and replaces that process when it fails."""
