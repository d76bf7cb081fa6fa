"""What coding agents' tools, commands and prompts mean."""
