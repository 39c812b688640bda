# Teaches the model to read a year that is written in words as a number.
#   loratrain train --config examples/regression.yaml        (from the checkout)
task: regression
data:
  path: examples/years.jsonl
split:
  val: 0.2
optim:
  lr: 0.0005
batch_size: 8
max_steps: 72
eval_every: 0
