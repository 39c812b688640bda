# SmolLM2-135M-Instruct learns what SmolLM2-360M-Instruct would say at each token of the orders' answers.
#   loratrain train --config examples/distill.yaml        (from the checkout)
# On the student's own answers: add --distill.answers student --distill.max-tokens 32 --distill.loss reverse_kl
task: distill
distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  path: examples/orders.jsonl
split:
  val: 0.1
optim:
  lr: 1e-3
batch_size: 4
max_steps: 20
eval_every: 0
