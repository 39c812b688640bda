"""`loratrain.fit`, in fitting.py, and `loratrain.load`, in loading.py. Neither imports torch before it is called."""
