#!/usr/bin/env bash
# A trainkeel run that survives pre-emption and time limits, by putting itself back in the queue:
#
#     sbatch examples/train.sbatch RUN CONFIG [OPTIONS OF trainkeel train]...
#
# RUN is a folder that the first node can still see after a requeue.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -uo pipefail

run=$1
shift
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}  # some versions of srun do not inherit it

if [ "$SLURM_JOB_NUM_NODES" = 1 ]; then
    # Nothing listens beyond loopback.
    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
    meeting=(--rdzv-backend=c10d --rdzv-conf=store_type=file --local-addr=127.0.0.1)
else
    # This script runs on the first node. Fixed node ranks keep rank 0 there too, beside RUN.
    first=${FIRST_NODE:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
    free_port='import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])'
    meeting=(--master-addr="$first" --master-port="${PORT:-$(python3 -c "$free_port")}")
fi

# A signal through torchrun would kill the workers 30 seconds later, perhaps in the middle of a
# save. A STOP file has no such deadline.
ask_to_stop() {
    [ "$asked" = TERM ] || asked=$1
    mkdir -p "$run" && touch "$run/STOP"
}
asked=no
trap 'ask_to_stop USR1' USR1  # the time limit is near
trap 'ask_to_stop TERM' TERM  # scancel, or pre-emption, after which SLURM requeues the job itself

# scancel may reach the workers before it reaches this script, so SLURM is asked too.
requeue() {
    case "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T 2>/dev/null)" in
        RUNNING | "") scontrol requeue "$SLURM_JOB_ID" ;;
    esac
}

rm -f "$run/STOP"
before=$(cksum "$run/status.json" 2>/dev/null)
srun bash -c 'exec torchrun --node-rank="${SLURM_NODEID:-0}" "$@"' torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${RANKS_PER_NODE:-gpu}" --max-restarts=3 \
    "${meeting[@]}" -m trainkeel train "$@" --out "$run" &
job=$!
while kill -0 "$job" 2>/dev/null; do
    wait "$job"  # which a trap cuts short
done
wait "$job"
code=$?
[ "$asked" = no ] || rm -f "$run/STOP"  # if the run has not taken it, the next one would

# torchrun turns every exit status but 0 into 1, so the run's own record decides.
state=$(python3 -c 'import json, sys; print(json.load(open(sys.argv[1]))["state"])' \
    "$run/status.json" 2>/dev/null)
# A start that was refused leaves the earlier record, and must not be requeued for ever.
[ "$before" != "$(cksum "$run/status.json" 2>/dev/null)" ] || state=unchanged
case "$code:$state:$asked" in
    0:*) exit 0 ;;
    *:gave_up:*) exit 3 ;;
    *:*:TERM) exit 75 ;;
    *:*:USR1) requeue && exit 75 ;;
    # By --max-time or a signal to the workers. A STOP file of the user's own ends the job.
    *:stopped:no) grep -q "STOP file" "$run/status.json" || requeue; exit 75 ;;
esac
exit "$code"
