#!/usr/bin/env bash
# Sets up a venv and checks the project. Further flags go to pytest.
#   bash tests/run.sh            ruff, mypy and the quick tests
#   bash tests/run.sh slow       the slow tests: installs, the benchmarks, the real model, the longer runs on ranks
#   bash tests/run.sh services   trackers, stores, schedulers and providers, with their own clients and real servers
#   bash tests/run.sh long       both of these at once, which is sooner done
#   bash tests/run.sh soak       outside CI: all pairs of choices, every flag, 50 kills, and fuzzing
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
source "$root/launch/venv.sh"
use_venv "$root/tests/requirements.txt"
cd "$root"
unset PYTHONDONTWRITEBYTECODE # or each of several hundred processes compiles the same sources

if [[ ${1:-} =~ ^(services|long)$ ]]; then
    use_venv "$root/tests/requirements-services.txt"
    source tests/programs.sh
    # Three at a time, since much of it is waiting.
    exec "$python" -m pytest --numprocesses 3 --dist loadfile -m "(${1/long/slow or services}) and not soak" "${@:2}"
elif [[ ${1:-} =~ ^(slow|soak)$ ]]; then
    [ "$1" = slow ] || use_venv "$root/tests/requirements-soak.txt"
    programs=${LORATRAIN_VENV:-$PWD/.venv}/programs # llama.cpp and Ollama, which `services` has installed
    export PATH=$PATH:$programs/bin:$programs/conda/bin
    exec "$python" -m pytest -m "$@"
fi

"$python" -m ruff check .
"$python" -m ruff format --check .
# mypy takes a package's name from its folder, and this checkout may have any name.
links=$(mktemp -d)
trap 'rm -r "$links"' EXIT
ln -s "$root" "$links/loratrain"
(cd "$links" && "$python" -m mypy --config-file "$root/pyproject.toml" --cache-dir "$root/.mypy_cache" loratrain)
"$python" -m pytest -m "not slow and not soak and not services" --numprocesses 2 --dist loadfile "$@"
