#!/usr/bin/env bash
# Install into .venv-floors the lowest version that pyproject.toml admits of every dependency, on
# the lowest Python, and run the commands and the tests that lean on them. What those packages need
# in turn is the newest that fits, as for a user. It downloads about 3 GB, most of it torch's.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv-floors
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$root"
./run.sh --version >/dev/null
export UV_PYTHON_DOWNLOADS=never

create_environment() {
    local python pyenv
    pyenv=$(pyenv root 2>/dev/null) || true
    for python in 3.10 "$pyenv"/versions/3.10*/bin/python .venv-oneflow/bin/python; do
        .venv/bin/uv venv --quiet --python "$python" "$venv" 2>/dev/null && return
    done
    echo "error: Python 3.10 was not found. Install it, or run ./run.sh setup-oneflow." >&2
    return 2
}

list_floors() {
    "$venv/bin/python" - <<'PYTHON'
import sys, tomli

with open("pyproject.toml", "rb") as file:
    project = tomli.load(file)["project"]
extras = project["optional-dependencies"]
users = [line for name in extras if name not in ("oneflow", "dev") for line in extras[name]]
for line in project["dependencies"] + users:
    if ">=" not in line and "<" not in line:
        sys.exit(f"error: give {line} a lower bound in pyproject.toml.")
    print(line.replace(">=", "=="))
PYTHON
}

install() {
    .venv/bin/uv pip install --quiet --python "$venv" "$@"
}

run() {
    echo "oneflow-face $*"
    "$venv/bin/oneflow-face" "$@" >log 2>&1 || { cat log; exit 1; }
}

[ -x "$venv/bin/python" ] || create_environment
install tomli
list_floors >"$work/floors.txt"
install --exact --requirement "$work/floors.txt" --editable . hypothesis pytest pytest-xdist
echo "$("$venv/bin/python" --version): $(paste -sd' ' "$work/floors.txt")"

cd "$work"
run demo --folder . num_epoch=1
run inspect 1/data
run export 1/run model.onnx
run eval model.onnx 1/data/unseen.bin
run embed 1/run 1/data embeddings.npy

# Hypothesis's tests search our own parsers, and Pillow reads 16-bit PPM but writes it only from 11.
cd "$root"
"$venv/bin/python" -m pytest --quiet --numprocesses=2 --dist=loadgroup --disable-warnings \
    -m "not slow and not hypothesis" -k "not (sixteen_bits and PPM)" \
    tests/{cli,config,data,evaluation,export,inference,prepare,weights,training/reporting,test_api.py} \
    tests/engines/torch/{test_builds,head/test_head}.py
# Only here does the check for an old driver meet a real CUDA build of torch. This torch's Inductor
# also writes other CUDA source than the newest. One family of backbones stands for all, to save time.
"$venv/bin/python" -m pytest --quiet --numprocesses=2 -m slow -k "not each_family or r50" \
    tests/engines/torch/{test_builds,test_cuda_source}.py
