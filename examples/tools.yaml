# Teaches the model to ask a tool where a parcel is, and not to guess. Run examples/tools-warm-start.yaml first.
#   loratrain train --config examples/tools.yaml        (from the checkout)
task: grpo
model:
  adapter: runs/parcels/warm-start
data:
  path: runs/parcels/questions.jsonl
split:
  val: 0.25
grpo:
  tools: examples/parcel_tools.py
  reward: examples/rewards.py
  samples: 6
  max_tokens: 72
  kl: 0
batch_size: 2
max_steps: 10
eval_every: 0
