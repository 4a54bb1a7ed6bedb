# Several machines. On each, add --machine_rank and --main_process_ip; --num_processes counts all GPUs.
compute_environment: LOCAL_MACHINE
mixed_precision: "no" # train.precision decides
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 8
rdzv_backend: static
main_process_port: 29500
