"""Connections and the bytes on them, whatever the route."""
