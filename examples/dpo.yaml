# Teaches the model to answer praise with thanks and a complaint with an apology, from pairs of answers.
#   loratrain train --config examples/dpo.yaml        (from the checkout)
# For the other losses, add --dpo.loss ipo or orpo, or --dpo.loss simpo --dpo.beta 2.
task: dpo
data:
  path: examples/pairs.jsonl
  chat_template: none
split:
  val: 0.08
optim:
  lr: 0.0005
batch_size: 8
max_steps: 16
eval_every: 0
