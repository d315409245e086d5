"""Puts a load on an engine or a server, and reports what its users would feel."""
