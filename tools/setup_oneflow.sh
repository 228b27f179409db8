#!/usr/bin/env bash
# Build .venv-oneflow, in which the ranks of engine=oneflow run. OneFlow 0.9.0 needs Python 3.10
# and old NumPy and protobuf, so it gets an environment of its own, without torch.
set -euo pipefail

usage() {
    echo "usage: tools/setup_oneflow.sh [--with-mxnet]"
    echo "  --with-mxnet  also install MXNet 1.9.1, which the tests of .rec files compare with"
}

fail() {
    echo "error: $*" >&2
    exit 2
}

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv-oneflow
python=$venv/bin/python
extra=()
for word in "$@"; do
    case $word in
        --with-mxnet) extra=("mxnet==1.9.1" "numpy<1.24") ;;
        -h | --help) usage && exit 0 ;;
        *) usage >&2 && fail "unknown option $word" ;;
    esac
done

is_310() {
    "$1" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 10))' 2>/dev/null
}

create_environment() {
    local candidate tool
    for candidate in python3.10 python3 "$(pyenv root 2>/dev/null)"/versions/3.10*/bin/python; do
        # Debian's python3.10 has no ensurepip without the package python3.10-venv.
        if is_310 "$candidate" && "$candidate" -c 'import ensurepip' 2>/dev/null; then
            "$candidate" -m venv --clear "$venv"
            return
        fi
    done
    for tool in micromamba mamba conda; do
        if command -v "$tool" >/dev/null; then
            rm -rf "$venv"
            "$tool" create --yes --quiet --prefix "$venv" --override-channels \
                --channel conda-forge python=3.10 pip
            return
        fi
    done
    fail "OneFlow 0.9.0 needs Python 3.10 with its venv module, and none was found." \
        "Install it (for example with 'pyenv install 3.10'), or install micromamba or conda," \
        "and run this again."
}

# The project's own dependencies less torch, then those of OneFlow and of the trackers.
list_requirements() {
    "$python" - "$root/pyproject.toml" <<'PYTHON'
import re, sys, tomli

with open(sys.argv[1], "rb") as file:
    project = tomli.load(file)["project"]
extras = project["optional-dependencies"]
used_by_ranks = "oneflow", "s3", "mlflow", "wandb", "tensorboard", "sacred"
for line in project["dependencies"] + [line for name in used_by_ranks for line in extras[name]]:
    if re.match(r"[\w.-]+", line)[0] != "torch":
        print(line)
PYTHON
}

install() {
    "$python" -m pip install --quiet --disable-pip-version-check "$@"
}

[ "$(uname -sm)" = "Linux x86_64" ] ||
    fail "OneFlow 0.9.0 has wheels for Linux x86_64 only, and this is $(uname -sm). Use engine=torch."

is_310 "$python" && "$python" -c 'import pip' 2>/dev/null || create_environment
echo "Installing OneFlow into $venv (about 4 GB the first time)" >&2
install tomli
list_requirements >"$venv/requirements.txt"
install --requirement "$venv/requirements.txt" "${extra[@]}"
echo "$root" >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/oneflow_face.pth"
(cd / && "$python" -c 'import oneflow, oneflow_face')
echo "OneFlow is ready. Try: ./run.sh demo engine=oneflow" >&2
