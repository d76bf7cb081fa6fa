"""Finds and reads the logs that Claude Code, Codex, Gemini CLI, opencode and pi keep of their conversations."""
