"""Adapters for released names whose arguments have changed. compat.py leads here; nothing else does."""
