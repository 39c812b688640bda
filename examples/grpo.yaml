# Teaches the model to answer a question about a sentence with the one right word. It never sees an answer.
#   loratrain train --config examples/grpo.yaml        (from the checkout)
# docs/reinforcement.md has the flags for the other losses: --grpo.loss grpo, dr_grpo or gspo.
task: grpo
data:
  path: examples/questions.jsonl
split:
  val: 0.25
grpo:
  reward: examples/rewards.py
  samples: 8
  max_tokens: 6
batch_size: 4
max_steps: 20
eval_every: 0
