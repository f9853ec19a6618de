"""Classifier networks, their inputs, and the saved model."""
