#!/usr/bin/env bash
# Installs the last commit from a wheel and from a git URL, each in a new environment outside the
# checkout, and there trains, saves and predicts.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

for source in wheel git; do
    "${PYTHON:-python3}" -m venv "$source"
    python=$source/bin/python
    if [ "$source" = wheel ]; then
        git clone -q "$root" clone
        "$python" -m pip wheel -q --no-deps -w dist ./clone
        "$python" -m pip install -q dist/seqkit-*.whl
    else
        "$python" -m pip install -q "git+file://$root"
    fi
    echo "From the $source install:"
    "$python" -m seqkit sentiment --epochs 1 --quiet --out "$source/run"
    "$python" -m seqkit sentiment --infer-only --out "$source/run" --text "A warm and funny film."
done
