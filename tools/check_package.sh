#!/usr/bin/env bash
# Install the project as a user would, twice: from a wheel, and from git (its last commit). Each
# goes into a new environment outside the checkout, and trains a preset by name. The first also runs
# the demo.
# The wheel must also hold every file of the package, such as winograd.cpp and the pages' templates,
# and the scripts of benchmarks/ must import from it.
#   tools/check_package.sh PYTHON [CONSTRAINTS]
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=$("${1:?give the Python to test with}" -c 'import sys; print(sys.executable)')
constraints=(${2:+--constraint "$(realpath "$2")"})
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

check() {
    "$python" -m venv --clear env
    env/bin/pip install --quiet --no-compile "${constraints[@]}" "$1"
    env/bin/oneflow-face train speed network=y1 image_size=32 batch_size=8 num_classes=1000 \
        graph=False max_steps=2 output=preset 2>preset.log || { cat preset.log; exit 1; }
    rm -rf preset
}

check_demo() {
    env/bin/oneflow-face demo --json 2>demo.log >demo.json || { cat demo.log; exit 1; }
    env/bin/python - <<'PYTHON'
import json, sys
from importlib.metadata import version
result = json.load(open("demo.json"))
before, after = (result[when]["unseen"]["accuracy"] for when in ("baseline", "scores"))
print(f"Python {sys.version.split()[0]}, torch {version('torch')}: {before:.3f} -> {after:.3f}")
sys.exit(after < before + 0.1)
PYTHON
}

"$python" -m pip wheel --quiet --no-deps --wheel-dir wheel "$root"
"$python" - "$root" wheel/*.whl <<'PYTHON'
import subprocess, sys, zipfile
root, wheel = sys.argv[1:]
tracked = subprocess.check_output(["git", "-C", root, "ls-files", "oneflow_face"], text=True)
if missing := set(tracked.splitlines()) - set(zipfile.ZipFile(wheel).namelist()):
    sys.exit(f"error: the wheel lacks {', '.join(sorted(missing))}.")
PYTHON
check wheel/*.whl
check_demo
for script in "$root"/benchmarks/*.py; do
    PYTHONPATH=$root/benchmarks env/bin/python -c 'import runpy, sys; runpy.run_path(sys.argv[1])' "$script"
done
check "git+file://$root"
