"""One file a step: each finds a cheaper form for part of a prompt, or a reason for none."""
