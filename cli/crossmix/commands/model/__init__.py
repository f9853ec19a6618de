"""Top-level commands, which train, score and export models."""
