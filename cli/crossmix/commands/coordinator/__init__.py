"""`crossmix coordinator` commands."""
