"""`loratrain pipeline`. `command.py` has its steps, in order."""
