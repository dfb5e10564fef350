"""Pages kept in host memory and on disk. `ekiden.core.tiers` decides which."""
