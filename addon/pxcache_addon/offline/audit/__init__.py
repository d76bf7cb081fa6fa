"""`pxcache audit`: what agents' logs record, what their cache misses cost, and what each profile would have saved."""
