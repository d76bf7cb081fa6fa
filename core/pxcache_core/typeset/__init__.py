"""Draws text as page images, which a model with vision may read for fewer tokens."""
