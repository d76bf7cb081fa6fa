"""Readers for recorded LLM traffic: flow files, HAR, request bodies, agents' logs and conversations."""
