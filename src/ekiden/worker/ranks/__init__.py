"""A worker's processes, of which there may be just one. Rank 0 decides; the others carry out its orders."""
