"""Tools that drive a server from outside."""
