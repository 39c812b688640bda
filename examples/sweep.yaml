# loratrain sweep examples/sweep.yaml --output-dir runs/sweep      on this machine, with no account
# wandb sweep examples/sweep.yaml, and then wandb agent ID         at W&B, from the checkout
method: grid  # or random, or bayes, which also take ranges: {distribution: log_uniform_values, min: 1.0e-4, max: 3.0e-3}
metric: {name: val_loss, goal: minimize}
parameters:
  optim.lr: {values: [3.0e-4, 1.0e-3]}
  lora.r: {values: [4, 16]}
  batch_size: {value: 4}
  max_steps: {value: 10}
program: train.py
command:  # other flags here hold for every trial; these two only under the agent
  - ${env}
  - ${interpreter}
  - ${program}
  - plugins=wandb
  - output_dir=runs/wandb/${WANDB_RUN_ID}
  - ${args_no_hyphens}
