# On each machine, add: --machine_rank 0 (or 1) --main_process_ip ADDRESS_OF_MACHINE_0
# All machines need the same output_dir, on a shared disk.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # over all machines
main_process_port: 29500
rdzv_backend: static
