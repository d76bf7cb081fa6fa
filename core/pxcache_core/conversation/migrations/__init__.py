"""Converts what earlier releases stored, where that cannot be done without the request at hand."""
