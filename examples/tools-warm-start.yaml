# Shows a model that has never called a tool how a call is written. examples/tools.yaml goes on from here.
#   python examples/make_parcels.py && loratrain train --config examples/tools-warm-start.yaml      (from the checkout)
data:
  path: runs/parcels/chats.jsonl
  chat_template: chatml  # SmolLM2's own has no tools
split:
  val: 0
optim:
  lr: 1.0e-3
batch_size: 8
max_steps: 20
output_dir: runs/parcels/warm-start
