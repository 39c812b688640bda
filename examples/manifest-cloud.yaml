# loratrain pipeline examples/manifest-cloud.yaml --dry-run
# Put in your own data, bucket and security group. The secrets go in .env; see docs/pipeline.md.
version: 1.0.0
model: {name: Qwen/Qwen2.5-0.5B-Instruct}
data: {path: examples/orders.jsonl}
quant: {type: nf4}
save_every: 50
compute:
  providers: [colab, thunder, aws]
  max_dollars: 10
  retries: 2
  colab: {gpu: A100, price: 1.2, max_hours: 3}
  thunder: {gpu: A100, max_dollars: 5}
  aws: {instance_type: g4dn.xlarge, security_group: sg-0123456789abcdef0, max_hours: 8}
output: {store: s3, path: "s3://my-bucket/models", what: both}
tag: {prefix: orders, branch: main, push: true}
notifications: {to: [slack]}
