# Sourced by launch/local.sh and tests/run.sh, with $root set to the checkout.
# `use_venv REQUIREMENTS` makes the venv if need be, installs that file once, and sets $python.

use_venv() {
    local venv=${LORATRAIN_VENV:-$root/.venv}
    local stamp=$venv/installed-$(cat "$root/requirements.txt" "$1" | cksum | cut -d' ' -f1)
    python=$venv/bin/python
    export PATH=$venv/bin:$PATH
    [ -f "$stamp" ] && [ -x "$python" ] && return

    if ! "$python" -m pip --version >/dev/null 2>&1; then
        if ! "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "error: loratrain needs Python 3.11 or newer. Name one with PYTHON=python3.12." >&2
            exit 2
        fi
        "${PYTHON:-python3}" -m venv "$venv"
    fi
    echo "Installing into $venv. This takes a few minutes, once." >&2
    # torch first: a package that asks for any torch would otherwise bring the newest.
    "$python" -m pip install --quiet "$(grep '^torch==' "$root/requirements.txt")"
    "$python" -m pip install --quiet --requirement "$1"
    # Only if it has changed: meanwhile there is no loratrain command, which a job in this venv may be about to call.
    local checkout="$root $(cksum <"$root/pyproject.toml")"
    if [ ! -x "$venv/bin/loratrain" ] || [ "$(cat "$venv/checkout" 2>/dev/null)" != "$checkout" ]; then
        "$python" -m pip install --quiet --no-deps --editable "$root"
        echo "$checkout" >"$venv/checkout"
    fi
    touch "$stamp"
}
