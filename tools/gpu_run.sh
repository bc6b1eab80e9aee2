#!/usr/bin/env bash
# Everything that needs a real GPU, the most telling first: bash tools/gpu_run.sh [STEP...]
# It works in a bare checkout with no network, given JAX for CUDA, CuPy, the other dependencies,
# psutil and pytest. log.txt and a report for each step go to the folder OUT; attach them to a bug
# report. All steps end within BUDGET seconds. The exit status is 0, 1 or 2, as jaxcomm's.
set -u
python=${PYTHON:-python3} budget=${BUDGET:-530}
known=(inventory quick kernels planted burn verify target bandwidth full sweep tests)
steps=("${@:-${known[@]}}")
for step in "${steps[@]}"; do
    if [[ " ${known[*]} " != *" $step "* ]]; then
        echo "gpu_run.sh: no step '$step'; there are: ${known[*]}. OUT names the folder." >&2
        exit 2
    fi
done
if [[ ! $budget =~ ^[1-9][0-9]*$ ]]; then
    echo "gpu_run.sh: BUDGET must be a whole number of seconds, not '$budget'" >&2
    exit 2
fi
out=$(realpath -m "${OUT:-gpu-run}")
mkdir -p "$out" || exit 2
cd "$(dirname "$0")/.." || exit 2
export PYTHONUNBUFFERED=1

# Of the seconds that are left, these are kept back for a step to write its report.
reserve=8

# jaxcomm ends itself at its deadline, and so keeps what it has found.
jaxcomm() {
    timeout --foreground -k 2 $((left + reserve - 3)) \
        "$python" -m jaxcomm "$@" --deadline "$left" --json "$out/$step.json"
}

run_step() {
    case $step in
        inventory) timeout 20 nvidia-smi; jaxcomm inventory ;;
        quick) jaxcomm check --platform gpu ;;
        kernels)  # the margins matter most where the check has failed
            jaxcomm check --platform gpu --level full --only ordinal.kernels --no-diagnose
            local status=$?
            timeout 20 "$python" -m tools.kernel_margins "$out/kernels.json" || return 2
            return $status ;;
        full) jaxcomm check --platform gpu --level full ;;
        verify) jaxcomm verify --platform gpu tests/samples/case.py ;;
        target) timeout --foreground -k 2 "$left" "$python" -m tools.target_check "$out/target.json" ;;
        burn)
            jaxcomm burn "${BURN:-20s}" --platform gpu || return
            timeout 60 "$python" -m tools.burn_speed "$out/burn.json" || return 2 ;;
        bandwidth) jaxcomm bandwidth --platform gpu ;;
        sweep) jaxcomm sweep --platform gpu --cases 20 --no-regressions ;;
        planted)  # a run that cannot fail proves nothing
            jaxcomm check --platform gpu --only ordinal.executable --inject bitflip,device=0 --summary |
                tee /dev/stderr | grep -q 'wrong-result on device 0$'
            case ${PIPESTATUS[*]} in "1 0 0") return 0 ;; [01]*) return 1 ;; *) return 2 ;; esac ;;
        tests)  # without those that the other steps have just run
            timeout --foreground -k 2 -s INT "$left" "$python" -m pytest -v -p no:cacheprovider \
                tests/gpu/test_any_gpus.py -k 'not main_job and not full_level' ;;
    esac
}

run_all() {
    local outcomes=() worst=0 outcome gpus
    gpus=$(timeout 30 "$python" -m jaxcomm inventory 2>/dev/null | grep -c '^GPU [0-9]')
    for step in "${steps[@]}"; do
        left=$((budget - SECONDS - reserve))
        if [ "$gpus" = 1 ] && [[ $step = bandwidth || $step = sweep ]]; then
            outcome="left out, as it needs two GPUs"
        elif [ "$left" -lt 5 ]; then
            outcome="not run, as the time is up"
            [ $worst = 1 ] || worst=2
        else
            echo "== $step, at $SECONDS s"
            run_step
            case $? in
                0) outcome=passed ;;
                1) outcome=failed worst=1 ;;
                *) outcome="no verdict"; [ $worst = 1 ] || worst=2 ;;
            esac
        fi
        outcomes+=("$step: $outcome")
    done
    echo "== after $SECONDS s"
    printf '%s\n' "${outcomes[@]}"
    return $worst
}

# Each line reaches the log at once, so a run that is killed loses nothing.
run_all 2>&1 | tee -i "$out/log.txt"
exit "${PIPESTATUS[0]}"
