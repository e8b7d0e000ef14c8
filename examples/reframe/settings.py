"""A ReFrame configuration to try the checks with. In your own, add the features, the devices and the resource."""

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
                    # Two checks at once would slow each other.
                    "max_jobs": 1,
                },
                {
                    "name": "gpu",
                    # Slurm, with or without accounting.
                    "scheduler": "squeue",
                    "launcher": "srun",
                    "access": ["--partition=gpu"],
                    "environs": ["builtin"],
                    "features": ["gpu", "multi-node", "rdma"],
                    "devices": [{"type": "gpu", "num_devices": 2}],
                    "resources": [{"name": "gpu", "options": ["--gpus-per-node={num_gpus_per_node}"]}],
                },
            ],
        }
    ]
}
