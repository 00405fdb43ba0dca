"""The processes of a job and the machines that they run on: start-up, peers, GPUs, CPU cores and signals."""
