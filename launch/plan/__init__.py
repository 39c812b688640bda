"""`loratrain plan`: the memory plan of a run, for a machine that need not be there."""
