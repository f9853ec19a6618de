"""Losses, training stages, the optimizer and gradient compression."""
