#!/usr/bin/env bash
# Sets up a venv and trains on this machine:  bash launch/local.sh [RANKS] [FLAGS...]
# With no flags, it runs the shipped example.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

ranks=1
if [[ ${1:-} =~ ^[0-9]+$ ]]; then
    ranks=$((10#$1))
    shift
fi
if [ "$ranks" -lt 1 ]; then
    echo "error: RANKS must be at least 1." >&2
    exit 2
fi
[ $# -gt 0 ] || set -- --config "$root/examples/orders.yaml"

source "$root/launch/venv.sh"
use_venv "$root/requirements.txt"

[ "$ranks" -gt 1 ] || exec "$python" "$root/train.py" "$@"
signals=SIGTERM,SIGINT,SIGQUIT,SIGUSR1
[ -n "$(trap -p HUP)" ] || signals+=,SIGHUP  # not if it is ignored, as under nohup
exec "$python" -m torch.distributed.run --nproc-per-node "$ranks" \
    --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
    --signals-to-handle "$signals" "$root/train.py" "$@"
