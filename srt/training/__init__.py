"""The only code that knows the internals of Trainer and its checkpoints."""
