"""Readers of each scan format."""
