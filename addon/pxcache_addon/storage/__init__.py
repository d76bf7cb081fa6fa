"""What pxcache keeps on disk or in PostgreSQL: the ledger, the history of events, and the event log."""
