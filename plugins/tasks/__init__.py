"""The objectives, one file each. `Task` in the package above is their interface.

`loratrain preview` loads a task for its flags and its `example`, and must not import torch. So torch, and the
helpers that import it, are imported inside the methods that need them.
"""
