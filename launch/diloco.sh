#!/usr/bin/env bash
# Sets up a venv, and trains a group of DiLoCo replicas on this machine:  bash launch/diloco.sh REPLICAS [FLAGS...]
# REPLICAS may be 2x4, for two replicas of four ranks each. With no flags, it runs the shipped example.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

[ $# -ne 1 ] || set -- "$1" --config "$root/examples/diloco.yaml"

source "$root/launch/venv.sh"
use_venv "$root/launch/requirements-diloco.txt"
exec "$python" -m loratrain diloco "$@"
