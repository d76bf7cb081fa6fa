"""Text drawn as pages."""
