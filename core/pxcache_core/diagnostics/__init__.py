"""Where a request left the one before it, why the cache missed, and what that cost."""
