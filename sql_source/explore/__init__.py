"""Explore data and try checks on it, outside a load."""
