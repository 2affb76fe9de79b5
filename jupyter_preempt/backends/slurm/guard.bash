# Runs a batch script, and queues it again if Slurm preempts it before the runner has queued a
# successor: during the `setup` lines, or as Python starts. It is a shell script because the job's
# Python may not work before those lines. It also keeps a sweep going whose member ends in them.
#
# Arguments: the script's kept copy, the file of the first sbatch's environment, and the command.
script=$1
environment=$2
shift 2
job=$SLURM_JOB_ID
[[ -z ${SLURM_ARRAY_TASK_ID-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

# A shell runs no trap while a command is in its foreground.
"$@" &
was_signalled=0
inner=$!
for signal in TERM HUP USR1 USR2; do
  trap "was_signalled=1; kill -$signal $inner 2> /dev/null" $signal
done
while kill -0 $inner 2> /dev/null; do wait $inner; done
wait $inner
status=$?

was_preempted() {
  grep -aqE "\*\*\* JOB $SLURM_JOB_ID ON .* DUE TO PREEMPTION" "${script%.*}.log" && return
  # The notice of a grace time ends the step, and the log does not say why.
  ((status > 128)) && squeue --all --noheader --jobs="$job" --Format=PreemptTime | grep -q '[0-9]'
}

has_a_successor() {
  squeue --all --noheader --me --format=%E | grep -qE "^afternotok:$job(\(|$)"
}

queue_a_successor() {
  local link=${JUPYTER_PREEMPT_LINK-} cut_short="${JUPYTER_PREEMPT_CUT_SHORT-} $job" variable
  if [[ -r $environment ]]; then
    unset $(compgen -e)
    while IFS= read -r -d '' variable; do export "$variable"; done < "$environment" 2> /dev/null
  fi
  JUPYTER_PREEMPT_LINK=$link JUPYTER_PREEMPT_CUT_SHORT=$cut_short \
    sbatch --quiet --begin=now --kill-on-invalid-dep=yes --dependency="afternotok:$job" "$script"
}

# A member of a sweep that ends lets the next one go. See `sweep_throttle`.
pass_the_turn_on() {
  local name=${script##*/} next
  local member=${name%%-*}
  grep -qs '"event": "end"' "${script%.*}.jsonl" && return  # The runner has done it.
  next=$(squeue --all --array --noheader --me --format='%i|%r|%o' |
    grep -E "^[0-9]+_[0-9]+\|JobHeldUser\|.*/launches/${member%???}-" | sort -t_ -k2n | head -n 1)
  [[ -z $next ]] || scontrol release "${next%%|*}"
}

# With status 75, the runner has left at a notice, and has seen to its successor. A template's trap
# may exit with 0.
if (((status != 0 || was_signalled) && status != 75)) && ! has_a_successor; then
  if was_preempted; then
    queue_a_successor
    exit 75
  fi
  [[ $environment ]] && pass_the_turn_on
fi
exit $status
