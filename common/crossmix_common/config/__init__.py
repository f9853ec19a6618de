"""Study configuration: settings, presets, method specs and migrations of stored data."""
