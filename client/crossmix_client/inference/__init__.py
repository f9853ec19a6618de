"""Prediction, evaluation, explanation and export of a trained model."""
