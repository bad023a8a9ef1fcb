"""`--cpu_devices`, and what else has to be settled before JAX starts."""

import argparse

from intern_jax.errors import UserError


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cpu_devices", type=int, metavar="N", help="simulate N devices on the CPU, in each process")


def choose_devices(arguments: argparse.Namespace) -> None:
    import jax

    from intern_jax.mesh.process import allow_gpu_memory

    allow_gpu_memory()
    if arguments.cpu_devices is not None:
        if arguments.cpu_devices < 1:
            raise UserError(f"--cpu_devices is {arguments.cpu_devices}: use 1 or more")
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", arguments.cpu_devices)
