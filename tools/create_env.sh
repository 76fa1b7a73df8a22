#!/bin/sh
# Create environment.yml's environment in the folder $1, with whichever installer is at hand.
set -eu
tools=$(dirname "$0")
specification="$tools/../environment.yml"
prefix=$1

if command -v micromamba >/dev/null; then
    exec micromamba create --yes --quiet --prefix "$prefix" --file "$specification"
fi
for installer in mamba conda; do
    if command -v $installer >/dev/null; then
        CONDA_ALWAYS_YES=true exec $installer env create --quiet --prefix "$prefix" --file "$specification"
    fi
done

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
python3 -m venv "$scratch"
"$scratch/bin/pip" install --quiet --disable-pip-version-check 'py-rattler>=0.30,<0.31' pyyaml
"$scratch/bin/python" "$tools/install_with_rattler.py" "$specification" "$prefix"
