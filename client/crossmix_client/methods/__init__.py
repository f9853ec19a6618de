"""Training methods: one module each, with a `build_transform` function."""
