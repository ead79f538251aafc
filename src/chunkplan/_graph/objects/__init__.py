"""Objects in masks and labels: finding them in a tile, joining them across tiles, and measuring."""
