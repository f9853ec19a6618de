"""A training round at a site."""
