"""The variables by which torchrun, accelerate, Slurm and MPI make a process one of a trainer's ranks.

A child that inherits them acts as that rank too. With torchrun's, torch waits for ever for a store that it should
have started itself.
"""

from collections.abc import Mapping

_NAMES = {
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "CROSS_RANK", "ROLE_RANK", "ROLE_NAME"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE", "LOCAL_SIZE", "CROSS_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "FORK_LAUNCHED", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # Slurm's other variables describe the job, which the child is a part of.
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS", "SLURM_NPROCS", "SLURM_TASKS_PER_NODE"),
}
_PREFIXES = (
    *("TORCHELASTIC_", "PET_"),
    *("ACCELERATE_", "FSDP_", "MEGATRON_LM_", "PARALLELISM_CONFIG_"),
    *("SLURM_NTASKS", "SLURM_STEP"),
    *("PMI_", "PMIX_", "OMPI_COMM_WORLD_", "MV2_COMM_WORLD_"),
)


def without_launcher(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment without those variables, for a process that is no rank of the trainer."""
    kept = {name: value for name, value in environment.items() if name not in _NAMES and not name.startswith(_PREFIXES)}
    if "TORCHELASTIC_RUN_ID" in environment and kept.get("OMP_NUM_THREADS") == "1":
        del kept["OMP_NUM_THREADS"]  # torchrun's default, for its own ranks
    return kept
