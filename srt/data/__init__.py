"""Files and rows in, samples out."""
