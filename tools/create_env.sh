#!/bin/sh
# `create_env.sh FOLDER ARGUMENT...` makes a virtual environment with the Python of .python-version, and runs
# `uv pip install ARGUMENT...` in it, at the versions of requirements.lock. Any python3 can start it.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
version=$(cat "$root/.python-version")
prefix=$1
shift

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
python3 -m venv "$scratch"
grep -E '^(uv|py-rattler)==' "$root/requirements.lock" |
    xargs "$scratch/bin/pip" install --quiet --disable-pip-version-check 2>"$scratch/errors" ||
    { cat "$scratch/errors" >&2; exit 1; }
uv="$scratch/bin/uv"

rm -rf "$prefix"
if ! python=$("$uv" python find --system --no-project "$version" 2>/dev/null); then
    "$scratch/bin/python" "$root/tools/install_python.py" "$version" "$prefix/python"
    python="$prefix/python/bin/python"
fi
"$uv" venv --quiet --allow-existing --no-project --python "$python" "$prefix"
"$uv" pip install --python "$prefix/bin/python" --constraints "$root/requirements.lock" "$@"
