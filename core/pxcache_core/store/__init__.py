"""The ledger: what pxcache stores about conversations, under which keys, and how it is read and written."""
