"""How the coordinator reaches its sites."""
