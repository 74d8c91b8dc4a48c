"""The token tree, and the attention, head and LoRA code that runs on it. Scoring and training both use them."""
