"""A ReFrame configuration for trying the checks. Copy its features, devices and resource into your own."""

site_configuration = {
    "systems": [
        {
            "name": "example",
            "hostnames": [".*"],
            "partitions": [
                {
                    "name": "local",
                    "scheduler": "local",
                    "launcher": "local",
                    "environs": ["builtin"],
                    # Concurrent checks would slow each other down.
                    "max_jobs": 1,
                },
                {
                    "name": "mpi",
                    "scheduler": "local",
                    "launcher": "mpirun",
                    "environs": ["builtin"],
                    "features": ["mpi"],
                    "max_jobs": 1,
                },
                {
                    "name": "gpu",
                    # This scheduler works with Slurm whether or not accounting is enabled.
                    "scheduler": "squeue",
                    "launcher": "srun",
                    "access": ["--partition=gpu"],
                    "environs": ["builtin"],
                    "features": ["gpu", "mpi", "multi-node", "rdma"],
                    "devices": [{"type": "gpu", "num_devices": 2}],
                    "resources": [{"name": "gpu", "options": ["--gpus-per-node={num_gpus_per_node}"]}],
                },
            ],
        }
    ]
}
