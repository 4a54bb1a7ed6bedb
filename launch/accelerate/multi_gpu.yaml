# The GPUs of one machine. Give their number as --num_processes.
compute_environment: LOCAL_MACHINE
mixed_precision: "no" # train.precision decides
distributed_type: MULTI_GPU
num_processes: 2
main_process_ip: 127.0.0.1
main_process_port: 0 # any free port
