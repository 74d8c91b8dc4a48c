compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 8  # or pass --num_processes
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true
  gradient_accumulation_steps: auto
