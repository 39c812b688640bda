# bash launch/diloco.sh 2 --config examples/diloco.yaml
# The shipped example on replicas. Each of two fragments is synced every 20 steps, and travels for one.
plugins: [diloco]
diloco: {fragments: 2, every: 20, delay: 1}
batch_size: 2  # of each replica
max_steps: 60
log_every: 10
