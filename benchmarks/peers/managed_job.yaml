name: skypilot
resources:
  infra: slurm
  cpus: 1
  job_recovery:
    recover_on_exit_codes: [75]
envs:
  FOLDER:
  VARIABLES:
run: cd "$FOLDER" && exec env $VARIABLES python by_hand.py
