"""Plugins that send a run's metrics to a service. `_tracker.py` is their base."""
