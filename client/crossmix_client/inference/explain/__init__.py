"""Grad-CAM and t-SNE figures."""
