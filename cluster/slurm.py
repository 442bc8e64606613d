"""Run an earsift job on Dask workers that Slurm starts.

Requires dask-jobqueue, earsift[tls], and a home directory that all nodes share. Example:

  python cluster/slurm.py nightly.toml --jobs 8 --cores 16 --queue batch
"""

import argparse
import re
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dask.config
from dask_jobqueue import SLURMCluster

import earsift.cli
from earsift.cluster.tls import clear_errors_on_close
from earsift.process_settings import WORKER_ENVIRONMENT

CERTIFICATE_DIRECTORY = Path.home() / ".earsift" / "slurm"  # certificates are deleted when the run ends
GIB_PER_CORE = 2
QUEUE_TIMEOUT_S = 6 * 3600
POLL_INTERVAL_S = 15
DASHBOARD_ADDRESS = "127.0.0.1:0"  # loopback, because Dask's HTTP port requires no certificate


def parse_walltime(walltime: str) -> int:
    """Convert `walltime` to seconds. Slurm's formats are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", walltime):
        raise ValueError(walltime)
    days, _, clock = walltime.rpartition("-")
    fields = [int(field) for field in clock.split(":")]
    units_s = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
    clock_s = sum(field * unit_s for field, unit_s in zip(fields, units_s, strict=False))
    return 86400 * int(days or 0) + clock_s


def create_cluster(options: argparse.Namespace) -> SLURMCluster:
    """Create a TLS cluster with one worker process per core. No Slurm job is submitted yet."""
    clear_errors_on_close()
    CERTIFICATE_DIRECTORY.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Workers transfer their results and exit before Slurm's time limit.
    lifetime_s = 0.9 * options.walltime
    stagger_s = 0.02 * options.walltime
    return SLURMCluster(
        cores=options.cores,
        processes=options.cores,
        memory=f"{options.cores * GIB_PER_CORE} GiB",
        queue=options.queue,
        walltime=f"{options.walltime // 60}:{options.walltime % 60:02}",
        interface=options.interface,
        security=True,  # generates temporary certificates
        shared_temp_directory=str(CERTIFICATE_DIRECTORY),
        scheduler_options={"dashboard": False, "dashboard_address": DASHBOARD_ADDRESS},
        worker_extra_args=[
            *("--no-dashboard", "--dashboard-address", DASHBOARD_ADDRESS),
            *("--preload", "earsift.cluster.tls"),
            *("--lifetime", f"{lifetime_s:.0f}s", "--lifetime-stagger", f"{stagger_s:.0f}s"),
        ],
        job_script_prologue=[
            f'export DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON="{WORKER_ENVIRONMENT}"',
            "export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES=[]",
        ],
    )


@contextmanager
def maintain_jobs(
    cluster: SLURMCluster, job_count: int, poll_interval_s: float = POLL_INTERVAL_S
) -> Iterator[None]:
    """Keep `job_count` Slurm jobs submitted, by replacing each job whose workers have exited.

    `cluster.adapt` cannot do this, because it continues to count jobs that have ended.
    """
    stop_event = threading.Event()

    async def check_jobs_have_workers() -> dict[str, bool]:
        worker_names = {worker.name for worker in cluster.scheduler.workers.values()}
        return {
            job_name: any(job_name + suffix in worker_names for suffix in spec.get("group", [""]))
            for job_name, spec in cluster.worker_spec.items()
        }

    def replace_ended_jobs() -> None:
        # Consecutive polls without a worker. A job is absent from this counter while it is still queued.
        missed_polls: Counter[str] = Counter()
        while not stop_event.wait(poll_interval_s):
            for job_name, has_workers in cluster.sync(check_jobs_have_workers).items():
                if has_workers:
                    missed_polls[job_name] = 0
                elif job_name in missed_polls:
                    missed_polls[job_name] += 1
                if missed_polls[job_name] > 1:  # a single miss may be a worker restart
                    del missed_polls[job_name]
                    cluster.sync(cluster.scale_down, [job_name])
                    cluster.scale(jobs=job_count)

    cluster.scale(jobs=job_count)
    monitor_thread = threading.Thread(target=replace_ended_jobs)
    monitor_thread.start()
    try:
        yield
    finally:
        stop_event.set()
        monitor_thread.join()


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", help="earsift job file")
    parser.add_argument("--jobs", type=int, default=4, help="number of Slurm jobs to submit")
    parser.add_argument("--cores", type=int, default=8, help="number of workers per Slurm job")
    parser.add_argument("--queue", help="Slurm partition")
    parser.add_argument(
        "--walltime",
        type=parse_walltime,
        default="08:00:00",
        help="time limit of each Slurm job; a job that ends is replaced",
    )
    parser.add_argument("--interface", help="network interface between the nodes, such as ib0")
    parser.add_argument("--print-script", action="store_true", help="print the Slurm script and exit")
    return parser.parse_args()


def main() -> None:
    """Start the cluster and run the job file on it."""
    options = parse_arguments()
    with (
        dask.config.set({"earsift.worker-timeout": QUEUE_TIMEOUT_S, "distributed.scheduler.http.routes": []}),
        create_cluster(options) as cluster,
    ):
        if options.print_script:
            print(cluster.job_script())
            return
        tls_config = {
            "distributed.comm.tls.ca-file": cluster.security.tls_ca_file,
            "distributed.comm.tls.client.cert": cluster.security.tls_client_cert,
            "distributed.comm.tls.client.key": cluster.security.tls_client_key,
        }
        with dask.config.set(tls_config), maintain_jobs(cluster, options.jobs):
            sys.argv[1:] = ["run", options.job, "--scheduler", cluster.scheduler_address]
            earsift.cli.main()  # provides the summary, the exit code and signal handling


if __name__ == "__main__":
    main()
