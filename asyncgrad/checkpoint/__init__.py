"""Find a checkpoint, read its settings and stream its weights."""
