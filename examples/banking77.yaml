# BANKING77: 77 intents of bank customers (Casanueva et al., 2020, CC BY 4.0).
# FOLDER holds its train.csv and test.csv.
#   BANKING77=FOLDER loratrain train --config examples/banking77.yaml
task: classification
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  path: ${BANKING77:-banking77}/train.csv
  test_path: ${BANKING77:-banking77}/test.csv
  # What opens every row is computed once a pass, so it is nearly free. The head reads the arrow.
  template: "The intent of this online banking customer's question: {text} =>"
split:
  val: 0.02
  stratify: category
classification:
  label_smoothing: 0.1
lora:
  r: 32
  alpha: 32
optim:
  lr: 1.0e-3
  schedule: linear
  warmup: 0.05
  beta2: 0.99
batch_size: 32
micro_tokens: 1024  # a step in one pass
epochs: 2
eval_every: 0
