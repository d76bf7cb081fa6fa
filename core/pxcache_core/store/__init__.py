"""What was sent, remembered so that it can be sent again."""
