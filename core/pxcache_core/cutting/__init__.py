"""Shortens long output by leaving out what is routine in it and keeping what is rare."""
