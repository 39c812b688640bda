"""Plugins that compare steps by a metric. `_ranked.py` is their base."""
