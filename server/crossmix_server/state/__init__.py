"""The coordinator's state directory and each run's stored files."""
