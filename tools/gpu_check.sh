#!/usr/bin/env bash
# Check the CUDA code on a GPU. A training run that must learn comes first, and then r50 against
# the baseline.
#
#   tools/gpu_check.sh [--stages NAME,...] [FOLDER [KEY=VALUE]...]
#   tools/gpu_check.sh --list
#
# A call ends within 10 minutes, and names the stages that it had no time for. A stage fails if its
# step falls back to eager code or loses its CUDA graphs.
# FOLDER must be new or empty; it is gpu-check by default. FOLDER/gpu-check.tar.gz holds all results.
# Settings go to every stage but `learn` and `tests`, and beat the stage's own. With device=cpu, it
# rehearses without a GPU.
# PYTHON names the interpreter, which needs the dependencies but no installed copy of the package.
# Exit status: 0 if all ran and passed, 1 if not, 2 if it cannot start.
set -uo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
archive=gpu-check.tar.gz
deadline=$((SECONDS + 570))
# Each with its limit in seconds. The first two fit one call, however long the first takes.
all_stages=(learn:240 r50-graphs:400 doctor:180 r50:240 head-8M:180 tests:300 r50-all-gpus:300
    r50-all-gpus-bf16:240 head-sampled:90 head-full:90 r50-plan:30 loader:30 mbf:240)

refuse() {
    echo "error: $1" >&2
    exit 2
}

# stage NAME: sets `command`.
stage() {
    local large=(num_classes=2000000 sample_rate=0.1) timed=(--seconds 3 --baseline)
    local everywhere=device_num_per_node=$gpus files
    case $1 in
        learn) command=("$python" -m oneflow_face demo --folder "$folder/learn" "device=$device"
            "graph=$compiled" "device_num_per_node=$((gpus > 1 ? 2 : 1))" --json) ;;
        r50-graphs) face bench "${large[@]}" cuda_graphs=True "${timed[@]}" ;;
        doctor) face doctor "${large[@]}" "$everywhere" ;;
        r50) face bench "${large[@]}" cuda_graphs=False "${timed[@]}" ;;
        # This shard has over 2^31 values. Only a whole step checks itself, so it gets a tiny backbone.
        head-8M) face bench num_classes=8000000 sample_rate=0.1 head_storage=bf16 network=r18 \
            image_size=16 --seconds 2 ;;
        # Other files may import extras that are not installed, and strict markers would need xdist.
        tests) mapfile -t files < <(grep -rl --include='test_*.py' 'mark\.gpu' tests)
            command=("$python" -m pytest -q -ra -m gpu -o addopts=--import-mode=importlib
                --junitxml="$folder/tests.xml" "${files[@]}") ;;
        r50-all-gpus) face bench "${large[@]}" "$everywhere" allreduce_precision=fp32 "${timed[@]}" ;;
        r50-all-gpus-bf16) face bench "${large[@]}" "$everywhere" allreduce_precision=bf16 "${timed[@]}" ;;
        head-sampled) face bench "${large[@]}" --only head "${timed[@]}" ;;
        head-full) face bench num_classes=93431 --only head "${timed[@]}" ;;
        r50-plan) face plan "${large[@]}" ;;
        loader) face bench --only data --seconds 2 ;;
        mbf) face bench network=mbf num_classes=93431 "${timed[@]}" ;;
    esac
}

# face COMMAND [WORD]...: of several values for a key the last counts, so the user's do.
face() {
    command=("$python" -m oneflow_face "$1" speed "device=$device" "${@:2}" "${settings[@]}" --json)
}

# judge NAME: prints the outcome of a stage that has exited with status 0.
judge() {
    "$python" "$root/tools/gpu_verdict.py" "$folder/$1" "${command[@]}" 2>>"$folder/$1.log" ||
        echo "failed: see $1.log"
}

# It is made again after each stage, so a call that is killed leaves one too.
pack() {
    (cd "$folder" && tar -czf ".$archive" --exclude="$archive" --exclude=data \
        --exclude='*.safetensors' -- * && mv ".$archive" "$archive") || failures=$((failures + 1))
}

# run NAME SECONDS: stdout goes to FOLDER/NAME.json, and stderr to FOLDER/NAME.log.
run() {
    local name=$1 limit=$2 left=$((deadline - SECONDS)) started=$SECONDS out=$1.json outcome
    [[ $name == tests ]] && out=tests.txt
    if ((left < limit / 2)); then
        outcome="not run: out of time"
        postponed+=("$name")
    else
        ((limit > left)) && limit=$left
        stage "$name"
        timeout --kill-after=15 "$limit" "${command[@]}" >"$folder/$out" 2>"$folder/$name.log"
        case $? in
            0) outcome=ok && [[ $name != tests ]] && outcome=$(judge "$name") ;;
            124 | 137) outcome="cut off after $limit s" ;;
            *) outcome="failed: see $out and $name.log" ;;
        esac
        [[ $outcome == cut* ]] && ((limit < $2)) && postponed+=("$name")
    fi
    [[ $outcome == ok* ]] || failures=$((failures + 1))
    printf '%-18s %4d s  %s\n' "$name" $((SECONDS - started)) "$outcome" | tee -a "$folder/summary.txt"
    pack
}

names=("${all_stages[@]%:*}") chosen=
case ${1:-} in
    --list) printf '%s s\n' "${all_stages[@]/:/ }" && exit ;;
    --stages) chosen=${2:-} && [[ $chosen ]] && shift 2 || refuse "--stages needs names: ${names[*]}." ;;
    -*) refuse "$1 is not an option. There are --stages NAME,... and --list." ;;
esac
for name in ${chosen//,/ }; do
    [[ " ${names[*]} " == *" $name "* ]] || refuse "$name is not a stage. They are: ${names[*]}."
done
folder=${1:-gpu-check} settings=("${@:2}")

found=$(command -v "$python") || refuse "$python is missing. Run ./run.sh first, or set PYTHON."
python=$(realpath --no-symlinks "$found") # A virtual environment's interpreter is a link.
lacking=$("$python" -c 'from importlib.util import find_spec
needs = "charset_normalizer cv2 easydict google jinja2 matplotlib numpy PIL psutil pydantic rich"
needs += " safetensors scipy simplejpeg sklearn torch typer xxhash yaml"
print(*(name for name in needs.split() if not find_spec(name)))')
[[ -z $lacking ]] || refuse "$python cannot import: $lacking. Install them, or add them to PYTHONPATH."
device=cpu gpus=1 compiled=False
if [[ " ${settings[*]} " != *" device=cpu "* ]]; then
    # Ask the driver: if it is torch that cannot use a GPU, `doctor` says why.
    device=cuda compiled=True
    gpus=$("$python" -c 'from oneflow_face.system.gpus import visible_gpus; print(len(visible_gpus()))') ||
        refuse "$python cannot import oneflow_face."
    ((gpus > 0)) || refuse "the driver shows no GPU, so nothing was run. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
fi
[[ -z $(ls -A -- "$folder" 2>/dev/null) ]] || refuse "$folder is not empty. Name a new folder."
mkdir -p -- "$folder" && folder=$(cd -- "$folder" && pwd) || refuse "cannot make $folder."
cd "$root" || exit 2

{
    "$python" -VV
    "$python" -m pip list --disable-pip-version-check
    lscpu
    nvidia-smi
    nvidia-smi topo -m
} >"$folder/machine.txt" 2>&1

failures=0 postponed=()
for entry in "${all_stages[@]}"; do
    name=${entry%:*}
    [[ -z $chosen || ,$chosen, == *",$name,"* ]] || continue
    [[ -z $chosen && $name == r50-all-gpus* ]] && ((gpus == 1)) && continue
    run "$name" "${entry#*:}"
done

if ((${#postponed[@]})); then
    echo "For the rest: $0 --stages $(IFS=, && echo "${postponed[*]}") NEW_FOLDER ${settings[*]}" |
        tee -a "$folder/summary.txt"
fi
pack
echo "The results are in $folder/$archive."
((failures == 0))
