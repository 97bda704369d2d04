"""Every option, and its spellings as a flag, a YAML key and a keyword."""
