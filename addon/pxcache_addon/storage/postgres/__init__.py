"""The store on PostgreSQL. These modules need the `postgres` extra, so they are imported only for a store."""
