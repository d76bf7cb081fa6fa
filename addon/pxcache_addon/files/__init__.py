"""Reads users' files and folders."""
