"""Decisions without I/O: no tensor, socket, thread, lock or clock."""
