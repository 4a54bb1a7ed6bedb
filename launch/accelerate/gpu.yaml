# One GPU.
compute_environment: LOCAL_MACHINE
mixed_precision: "no" # train.precision decides
distributed_type: "NO"
num_processes: 1
