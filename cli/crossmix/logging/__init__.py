"""Log configuration and redaction."""
