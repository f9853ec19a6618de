"""Training of the lung segmentation network that ships with the client."""
