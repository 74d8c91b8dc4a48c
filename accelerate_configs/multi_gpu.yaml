compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 8  # or pass --num_processes
