# Two sources of different layouts: three chats with an order for each prompt with a one-word answer.
data:
  path: [examples/orders.jsonl, examples/questions.jsonl]
  weights: [0.75, 0.25]
batch_size: 8
max_steps: 16
optim:
  lr: 1e-3
