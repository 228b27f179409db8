#!/usr/bin/env bash
# Check the CUDA code on a GPU, the most telling things first, and keep their JSON.
#
#   tools/gpu_check.sh [--stages NAME,...] [FOLDER [KEY=VALUE]...]
#   tools/gpu_check.sh --list
#
# A call ends within 10 minutes, and names the stages that it had no time for.
# FOLDER must be new or empty; it is gpu-check by default. Settings go to every stage but `learn`
# and `tests`, and beat the stage's own. With device=cpu, it rehearses without a GPU.
# PYTHON names the interpreter. Exit status: 0 if all ran and passed, 1 if not, 2 if it cannot start.
set -uo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
deadline=$((SECONDS + 570))
# Each with its limit in seconds.
all_stages=(doctor:180 learn:270 r50-graphs:300 r50:240 tests:300 r50-all-gpus:300 head-sampled:90
    head-8M:120 head-full:90 r50-plan:30 loader:30 mbf:240)

refuse() {
    echo "error: $1" >&2
    exit 2
}

# stage NAME: sets `command`.
stage() {
    local large=(num_classes=2000000 sample_rate=0.1) timed=(--seconds 3 --baseline)
    local everywhere=device_num_per_node=$gpus
    case $1 in
        doctor) face doctor "${large[@]}" "$everywhere" ;;
        learn) command=("$python" -m oneflow_face demo --folder "$folder/learn" "device=$device"
            "graph=$compiled" "device_num_per_node=$((gpus > 1 ? 2 : 1))" --json) ;;
        r50-graphs) face bench "${large[@]}" cuda_graphs=True "${timed[@]}" ;;
        r50) face bench "${large[@]}" cuda_graphs=False "${timed[@]}" ;;
        tests) command=("$python" -m pytest -q -m gpu --junitxml="$folder/tests.xml") ;;
        r50-all-gpus) face bench "${large[@]}" "$everywhere" "${timed[@]}" ;;
        head-sampled) face bench "${large[@]}" --only head "${timed[@]}" ;;
        head-8M) face bench num_classes=8000000 sample_rate=0.1 head_storage=bf16 --only head --seconds 2 ;;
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

has_learnt() {
    "$python" - "$folder/learn.json" 2>>"$folder/learn.log" <<'PYTHON'
import json, sys

result = json.load(open(sys.argv[1]))
before, after = (result[when]["unseen"]["accuracy"] for when in ("baseline", "scores"))
if not after >= max(before + 0.05, 0.8):
    sys.exit(f"It did not learn: the accuracy went from {before:.3f} to {after:.3f}.")
PYTHON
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
            0) outcome=ok ;;
            124 | 137) outcome="cut off after $limit s" ;;
            *) outcome="failed: see $out and $name.log" ;;
        esac
        [[ $outcome == cut* ]] && ((limit < $2)) && postponed+=("$name")
        [[ $name == learn && $outcome == ok ]] && ! has_learnt && outcome="failed: see learn.log"
    fi
    [[ $outcome == ok ]] || failures=$((failures + 1))
    printf '%-16s %4d s  %s\n' "$name" $((SECONDS - started)) "$outcome" | tee -a "$folder/summary.txt"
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

command -v "$python" >/dev/null || refuse "$python is missing. Run ./run.sh first, or set PYTHON."
device=cpu gpus=1 compiled=False
if [[ " ${settings[*]} " != *" device=cpu "* ]]; then
    # Ask the driver: if it is torch that cannot use a GPU, `doctor` says why.
    device=cuda compiled=True
    gpus=$(cd "$root" && "$python" -c 'from oneflow_face.system.gpus import visible_gpus; print(len(visible_gpus()))') ||
        refuse "$python cannot import oneflow_face."
    ((gpus > 0)) || refuse "the driver shows no GPU, so nothing was run. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
fi
[[ -z $(ls -A -- "$folder" 2>/dev/null) ]] || refuse "$folder is not empty. Name a new folder."
mkdir -p -- "$folder" && folder=$(cd -- "$folder" && pwd) || refuse "cannot make $folder."
cd "$root" || exit 2

failures=0 postponed=()
for entry in "${all_stages[@]}"; do
    name=${entry%:*}
    [[ -z $chosen || ,$chosen, == *",$name,"* ]] || continue
    [[ -z $chosen && $name == r50-all-gpus ]] && ((gpus == 1)) && continue
    run "$name" "${entry#*:}"
done

echo "Results are in $folder."
if ((${#postponed[@]})); then
    echo "For the rest: $0 --stages $(IFS=, && echo "${postponed[*]}") NEW_FOLDER ${settings[*]}" |
        tee -a "$folder/summary.txt"
fi
((failures == 0))
