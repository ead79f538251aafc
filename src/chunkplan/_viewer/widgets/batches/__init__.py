"""The Batches tab: statistics of each stage, as numbers, plots and CSV."""
