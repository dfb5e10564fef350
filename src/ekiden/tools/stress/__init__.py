"""`ekiden stress`: a seeded mix of requests against a server, and the checks that it must pass."""
