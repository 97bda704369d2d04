"""Guesses at the next tokens. Nothing here can change a token, only how soon it comes."""
