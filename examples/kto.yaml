# Teaches the model to answer praise with thanks and a complaint with an apology, from answers marked right or wrong.
#   loratrain train --config examples/kto.yaml        (from the checkout)
task: kto
data:
  path: examples/feedback.jsonl
  chat_template: none
split:
  val: 0.08
optim:
  lr: 0.0005
batch_size: 8
max_steps: 23
eval_every: 0
