"""Finds and reads the logs that Claude Code, Codex, opencode and pi keep of their conversations."""
