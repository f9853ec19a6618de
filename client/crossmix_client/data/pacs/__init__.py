"""Downloading studies from a PACS."""
