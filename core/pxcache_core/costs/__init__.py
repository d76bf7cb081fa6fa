"""A cost model of the providers' prompt caches, and the decisions that rest on it."""
