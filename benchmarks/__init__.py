"""Speed, as ratios to peers that run in the same process. See docs/performance.md."""
