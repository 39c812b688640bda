"""--grpo.tools: the model calls the user's functions over several turns. `exchanges.py` is the way in."""
