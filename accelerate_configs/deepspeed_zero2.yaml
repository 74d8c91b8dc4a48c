compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 8  # or pass --num_processes
deepspeed_config:
  zero_stage: 2
  gradient_accumulation_steps: auto
