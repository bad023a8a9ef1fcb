#!/bin/bash
# sbatch --nodes=N tools/train.slurm WORKDIR [flags of `intern-jax train`]
#
# Trains to the end, through time limits, preemption, crashes and hangs. `touch WORKDIR/STOP` ends it for good.
# Options given to sbatch replace these.
#SBATCH --job-name=intern-jax
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the time limit, the tasks are told to save and exit.
#SBATCH --signal=TERM@600

set -u
workdir=${1:?name the work directory first}
shift
: "${INTERN_JAX:=intern-jax}"
: "${MAX_RESTARTS:=200}"
# A fault that comes back at once, such as too little memory, is not cured by restarting.
: "${MAX_QUICK_FAILURES:=5}" "${QUICK_SECONDS:=1800}"
events=$workdir/events.jsonl
quick_failures=$workdir/.quick-failures-$SLURM_JOB_ID

last_event() { tail -n 1 "$events" 2>/dev/null; }
give_up() {
    echo "Not requeued: $1"
    rm -f "$quick_failures"
    exit "$status"
}

# The tasks get the signal too: outlive them.
trap : TERM
event_before=$(last_event)
# srun returns its tasks' highest status. Killing the others at the first exit would make a mistake look like a crash.
srun --kill-on-bad-exit=0 --wait=120 "$INTERN_JAX" train --workdir="$workdir" "$@"
status=$?

if ((status == 0)); then
    event=$(last_event)
    [[ $event != "$event_before" && $event == *'"cause": "signal"'* ]] || give_up "finished, or stopped by the stop file"
elif ((status <= 2 || status == 126 || status == 127)); then
    give_up "the error above needs a person"
fi
# After scancel a requeue would bring the job back. After some kinds of preemption, Slurm has requeued it already.
[[ $(scontrol show job "$SLURM_JOB_ID") == *JobState=RUNNING* ]] || give_up "Slurm has cancelled or requeued the job"
((${SLURM_RESTART_COUNT:-0} < MAX_RESTARTS)) || give_up "restarted $MAX_RESTARTS times already"
if ((status == 0 || SECONDS >= QUICK_SECONDS)); then
    rm -f "$quick_failures"
else
    mkdir -p "$workdir" && echo "$status" >>"$quick_failures" || give_up "cannot write to $workdir"
    (($(wc -l <"$quick_failures") < MAX_QUICK_FAILURES)) || give_up "$MAX_QUICK_FAILURES quick failures in a row"
fi
echo "Requeueing after status $status"
scontrol requeue "$SLURM_JOB_ID"
