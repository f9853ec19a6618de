"""Classification metrics, score histograms and the run report."""
