"""Collecting the sites' scores, the shortcut audit and the report."""
