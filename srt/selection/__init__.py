"""Scores in, decisions and weights out. No model and no I/O."""
