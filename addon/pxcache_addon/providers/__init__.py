"""The work behind the commands that call a provider."""
