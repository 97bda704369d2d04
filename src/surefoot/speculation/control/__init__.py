"""Decides how much to speculate."""
