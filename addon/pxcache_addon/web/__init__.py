"""The live page, served on the proxy's own port."""
