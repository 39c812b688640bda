#!/usr/bin/env bash
# Checks the CUDA path against the fp32 reference, and benchmarks it. Needs no network, and under 10 minutes.
#   bash tests/gpu.sh                         with $PYTHON (default python3), which has torch, transformers and peft
#   bash tests/gpu.sh --figures DIR           where the results and the profiles go (default runs/gpu)
#   bash tests/gpu.sh --only PATTERN          the checks whose names match a regular expression
#   bash tests/gpu.sh --rehearse              the same on a CPU, with tiny shapes
#   bash tests/gpu.sh --gather-wheels DIR     on a machine with a network: what such a Python lacks
#   WHEELS=DIR bash tests/gpu.sh              installs those for this run alone
set -euo pipefail
python=${PYTHON:-python3}
tests=$(dirname "${BASH_SOURCE[0]}")

if [ "${1:-}" = --gather-wheels ]; then
    # For Linux on x86-64, whatever this machine is. None of them is built for one version of Python.
    exec "$python" -m pip download --quiet --no-deps --only-binary=:all: --dest "${2:?name a folder for the wheels}" \
        --platform=manylinux{_2_28,_2_24,_2_17,2014}_x86_64 \
        --constraint "$tests/../requirements.txt" tyro typeguard docstring_parser python-dotenv bitsandbytes
fi

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
if [ -n "${WHEELS:-}" ]; then
    "$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$scratch/packages" "$WHEELS"/*.whl
    export PYTHONPATH=$scratch/packages${PYTHONPATH:+:$PYTHONPATH}
fi
export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 LORATRAIN_CACHE=$scratch/cache
"$python" "$tests/gpu.py" "$scratch" "$@"
