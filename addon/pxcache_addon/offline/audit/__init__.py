"""What agents' logs say was spent and lost to cache misses, and what each profile would have cost."""
