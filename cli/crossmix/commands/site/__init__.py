"""`crossmix site` commands."""
