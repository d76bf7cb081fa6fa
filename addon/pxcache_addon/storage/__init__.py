"""The state folder: the ledger and the event log."""
