"""The mitmproxy side: hooks, options and threads around the engine."""
