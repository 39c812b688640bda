"""Plugins that tell someone how a run goes. `_notifier.py` is their base."""
