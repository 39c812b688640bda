"""The run folder and its checkpoints. Whatever is written there appears whole or not at all.

A checkpoint holds each trainable weight and its optimizer's state whole and by name, so it knows nothing of
backends or ranks. Nothing here knows of the Run either: plugins/_checkpoints.py joins the two.
"""
