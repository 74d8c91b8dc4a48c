"""The decision log, and what is shown from it."""
