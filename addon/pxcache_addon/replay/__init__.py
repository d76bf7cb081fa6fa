"""Recorded traffic, replayed under each profile."""
