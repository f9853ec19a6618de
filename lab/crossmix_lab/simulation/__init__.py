"""A whole federation on one machine, in one process or over loopback."""
