"""Bounds and search on a compiled spec and a network."""
