"""Errors, validated records, atomic files, locks, keys and devices."""
