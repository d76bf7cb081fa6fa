"""The addon as mitmproxy loads it."""
