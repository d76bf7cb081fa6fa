"""The way of a request: recall, decide, plan, check, store."""
