"""One window of candidates: score, select, reflect, record."""
