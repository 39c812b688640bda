"""Plugins that keep checkpoints and results off the machine. `_store.py` is their base."""
