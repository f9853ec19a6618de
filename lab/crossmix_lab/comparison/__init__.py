"""Training several methods on one cohort, over several seeds, for one table."""
