"""Objects in a viewer: their table, the way from a row to an object and back, and their marks."""
