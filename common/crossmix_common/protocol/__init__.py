"""Messages, secure aggregation and enrollment documents."""
