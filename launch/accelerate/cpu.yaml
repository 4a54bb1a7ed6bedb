# Gloo processes on a machine without a GPU. Accelerate starts several only under the name MULTI_GPU.
compute_environment: LOCAL_MACHINE
mixed_precision: "no" # train.precision decides
distributed_type: MULTI_GPU
num_processes: 2
main_process_ip: 127.0.0.1
main_process_port: 0 # any free port
