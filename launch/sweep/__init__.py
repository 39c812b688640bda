"""`loratrain sweep`. `command.py` is the way in."""
