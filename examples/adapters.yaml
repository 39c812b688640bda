# A short run on orders.jsonl, for comparing ways to train an adapter. Add one of these, or several:
#   --lora.dora    --lora.plus 8    --optim.type muon --optim.lr 1.5e-3
batch_size: 4
max_steps: 20
split:
  val: 0.08
plugins: [score]
score:
  by: [json]
  max_tokens: 32
