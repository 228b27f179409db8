#!/usr/bin/env bash
# Sets up .venv if need be, and then:
#   ./run.sh                  runs the demo
#   ./run.sh test [ARGS]      runs the tests
#   ./run.sh setup-oneflow    adds the environment of the OneFlow engine
#   ./run.sh COMMAND [ARGS]   runs any oneflow-face command
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv

find_python() {
    local name
    for name in ${PYTHON:+"$PYTHON"} python3.11 python3 python3.12 python3.13 python3.10; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    echo "error: Python 3.10 or newer is needed. Install it, or name it in \$PYTHON." >&2
    return 2
}

# PyPI's torch has no code for older GPUs and needs a new driver. The environment serves every GPU
# of the machine, also those that are hidden just now.
install_torch_for_gpus() {
    local build
    read -ra build <<<"$(env -u CUDA_VISIBLE_DEVICES PYTHONPATH="$root" \
        "$venv/bin/python" -m oneflow_face.engines.torch.builds)"
    [ ${#build[@]} -gt 0 ] || return 0
    echo "PyPI's torch does not fit this driver and its GPUs. Installing ${build[0]}"
    "$venv/bin/python" -m pip install --quiet "${build[@]}" ||
        echo "warning: going on without it. For the GPUs, run: $venv/bin/pip install ${build[*]}"
}

# The stamp is written last, so an interrupted installation is simply run again.
stamp=$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)$root
if [ "$(cat "$venv/.installed" 2>/dev/null)" != "$stamp" ]; then
    echo "Installing into $venv" >&2
    python=$(find_python)
    "$python" -m venv "$venv"
    install_torch_for_gpus >&2
    (cd "$root" && "$venv/bin/python" -m pip install --quiet --constraint constraints.txt \
        --editable '.[onnx,hub,s3,heic,parquet,mlflow,wandb,tensorboard,sacred,dev]') >&2
    echo "$stamp" >"$venv/.installed"
fi

if [ -x "$root/.venv-oneflow/bin/python" ]; then
    export ONEFLOW_FACE_ONEFLOW_PYTHON=${ONEFLOW_FACE_ONEFLOW_PYTHON:-$root/.venv-oneflow/bin/python}
fi

case ${1:-} in
    "") exec "$venv/bin/oneflow-face" demo ;;
    test) cd "$root" && exec "$venv/bin/python" -m pytest --numprocesses=2 --dist=loadgroup "${@:2}" ;;
    setup-oneflow) exec "$root/tools/setup_oneflow.sh" "${@:2}" ;;
    *) exec "$venv/bin/oneflow-face" "$@" ;;
esac
