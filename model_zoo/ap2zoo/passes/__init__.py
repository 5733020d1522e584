"""Rewrites of a network."""
