"""The history: every event without its layers, and sums over them, in SQL that SQLite and PostgreSQL both run."""
