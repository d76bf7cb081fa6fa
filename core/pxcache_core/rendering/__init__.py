"""Prepares text for pages and stubs: what is cleaned away, what may be left out, and what must stay exact."""
