# loratrain pipeline examples/manifest.yaml
# Trains the shipped example on this machine, and stores and tests it in models/. It needs no account.
version: 1.0.0
batch_size: 8
optim: {lr: 1e-3}
split: {val: 0.05, test: 0.05}
output: {what: adapter}

# To tag it in the repository that you start in:
# tag: {prefix: orders, branch: main, push: false}
