"""Synthetic chest CT cohorts."""
