# Sourced in the checkout's root. Installs the servers and programs of the services tests, beside the venv.

programs=${LORATRAIN_VENV:-$PWD/.venv}/programs
export PATH=$PATH:$programs/bin:$programs/conda/bin

from_pip() { # each has an environment of its own, since their requirements clash with ours
    [ -e "$programs/bin/$1" ] && return
    "${PYTHON:-python3}" -m venv --clear "$programs/$1"
    "$programs/$1/bin/pip" install --quiet --no-compile "$2"
    mkdir -p "$programs/bin"
    ln -s "../$1/bin/$1" "$programs/bin/$1"
}

for program in ip sshd ssh sbatch slurmctld slurmd munged; do
    if ! PATH=$PATH:/usr/sbin command -v $program >/dev/null; then
        echo "error: $program is missing. Install the Debian packages that .ci/run names." >&2
        exit 2
    fi
done
from_conda=(
    seaweedfs=4.18 rclone etcd kubernetes-server=1.34 kubernetes-client=1.34 actionlint
    "llama.cpp=9222=cpu*"
)
if [ "$(cat "$programs/conda/installed" 2>/dev/null)" != "${from_conda[*]}" ]; then
    command -v micromamba >/dev/null || { echo "error: install micromamba." >&2; exit 2; }
    micromamba create --quiet --yes --prefix "$programs/conda" --channel conda-forge "${from_conda[@]}"
    echo "${from_conda[*]}" >"$programs/conda/installed"
fi
if [ ! -e "$programs/bin/ollama" ]; then # beside llama.cpp, it would load that one's ggml library, and crash
    micromamba create --quiet --yes --prefix "$programs/ollama" --channel conda-forge "ollama=0.24.0=cpu*"
    mkdir -p "$programs/bin"
    ln -s ../ollama/bin/ollama "$programs/bin/ollama"
fi
from_pip airflow apache-airflow==3.3.2
from_pip dvc dvc==3.67.1
