"""Models that embed or classify: the text encoders, and the head that any of them ends with."""
