"""A worker of several processes. Rank 0 decides; the others carry out its orders and report facts."""
