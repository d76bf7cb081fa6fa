"""Prices, cache rules and image costs, as data."""
