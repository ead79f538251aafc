"""Compare a result under two chunkings, and find the op at fault."""
