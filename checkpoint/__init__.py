"""The run folder and its checkpoints. Whatever is written there appears whole or not at all.

A checkpoint holds each trainable weight and its two moments whole and by name, so it knows nothing of
backends or ranks.
"""
