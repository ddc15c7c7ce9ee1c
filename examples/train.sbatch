#!/usr/bin/env bash
# A trainkeel run that survives pre-emption and time limits, by putting itself back in the queue:
#
#     sbatch examples/train.sbatch RUN CONFIG [OPTIONS OF trainkeel train]...
#
# RUN is a folder that the first node can still see after a requeue.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -uo pipefail

run=$1
shift
first=${FIRST_NODE:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}

# A signal through torchrun would kill the workers 30 seconds later, perhaps in the middle of a
# save. A STOP file has no such deadline.
ask_to_stop() {
    asked=yes
    mkdir -p "$run" && touch "$run/STOP"
}
asked=no
trap ask_to_stop USR1 TERM

rm -f "$run/STOP"
before=$(cksum "$run/status.json" 2>/dev/null)
srun torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${RANKS_PER_NODE:-gpu}" --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$first:${PORT:-29400}" \
    -m trainkeel train "$@" --out "$run" &
job=$!
while kill -0 "$job" 2>/dev/null; do
    wait "$job"  # which a trap cuts short
done
wait "$job"
code=$?

# torchrun turns every exit status but 0 into 1, so the run's own record decides.
state=$(python3 -c 'import json, sys; print(json.load(open(sys.argv[1]))["state"])' \
    "$run/status.json" 2>/dev/null)
# A start that was refused leaves the earlier record, and must not be requeued for ever.
[ "$before" != "$(cksum "$run/status.json" 2>/dev/null)" ] || state=unchanged
case "$code:$state:$asked" in
    0:*) exit 0 ;;
    *:gave_up:*) exit 3 ;;
    *:*:yes) scontrol requeue "$SLURM_JOB_ID" && exit 75 ;;
    # By --max-time or a signal to the workers. A STOP file of the user's own ends the job.
    *:stopped:no) grep -q "STOP file" "$run/status.json" || scontrol requeue "$SLURM_JOB_ID"; exit 75 ;;
esac
exit "$code"
