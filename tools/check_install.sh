#!/usr/bin/env bash
# Installs seqkit from a wheel of the checkout, from a git URL, and with no C++ compiler, each in a
# new environment outside the checkout. Each install must train on the expected back end, save the
# model and predict with it.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

for source in ${@:-wheel git no-compiler}; do
    "${PYTHON:-python3}" -m venv "$source"
    python=$source/bin/python kernel=native
    if [ "$source" = wheel ]; then
        if [ -n "${UV:-}" ]; then # uv is quicker than pip.
            "$UV" build -q --wheel -o dist "$root"
            "$UV" pip install -q -p "$python" dist/seqkit-*.whl
        else
            "$python" -m pip wheel -q --no-deps -w dist "$root"
            "$python" -m pip install -q dist/seqkit-*.whl
        fi
    elif [ "$source" = git ]; then
        "$python" -m pip install -q "git+file://$root"
    else
        CXX=false "$python" -m pip install -q "git+file://$root"
        kernel=scan
    fi
    echo "From the $source install:"
    "$python" -m seqkit sentiment --epochs 1 --quiet --out "$source/run"
    grep "\"kernel\": \"$kernel\"" "$source/run/metrics.json"
    "$python" -m seqkit sentiment --infer-only --out "$source/run" --text "A warm and funny film."
done
