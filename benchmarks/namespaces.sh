#!/bin/sh
# Run a job on a real cluster inside one machine, and compare its rows with those of a local run.
#
#   sh benchmarks/namespaces.sh [DIRECTORY]      (as root; default: tests/data)
#
# The scheduler, each worker, the client and an S3 server each get a network namespace, connected only to each
# other. cluster/hosts.sh starts the cluster, with TLS. The inputs and the store are only in S3.
# The job runs twice. In the second run, a concurrent writer is rejected, both workers stop and a new one joins.
# Requires iproute2, openssl, SeaweedFS's `weed` and an environment with earsift[s3] on the PATH.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
input_directory=$(realpath "${1:-$root/tests/data}")
work_directory=$(mktemp -d)
prefix=earsift$$
s3=10.77.0.1 scheduler=10.77.0.2 worker1=10.77.0.3 worker2=10.77.0.4 late_worker=10.77.0.5 client=10.77.0.6
hosts="$s3 $scheduler $worker1 $worker2 $late_worker $client"

unset AWS_PROFILE AWS_SESSION_TOKEN DASK_SCHEDULER_ADDRESS
export AWS_ENDPOINT_URL="http://$s3:8333" AWS_ACCESS_KEY_ID=dummy AWS_SECRET_ACCESS_KEY=dummy-secret
export AWS_DEFAULT_REGION=us-east-1 AWS_EC2_METADATA_DISABLED=true NO_PROXY='*' no_proxy='*'
export EARSIFT_TLS="$work_directory/tls" EARSIFT_SSH="sh $work_directory/ssh" EARSIFT_WORKER_OPTIONS="--nworkers 1"

clean_up() {
    for host in $hosts switch; do
        ip netns pids "$prefix-$host" | xargs -r kill -9 || true
        ip netns delete "$prefix-$host" || true
    done
    rm -rf "$work_directory"
}
trap clean_up EXIT
trap 'exit 1' INT TERM

run_on_host() { # host, command...
    namespace=$prefix-$1
    shift
    ip netns exec "$namespace" "$@"
}

wait_for_log() { # host, pattern, log file
    attempt_count=0
    until grep -qs "$2" "$work_directory/$1/$3"; do
        [ $((attempt_count += 1)) -lt 120 ] || { tail "$work_directory"/*/*.log "$work_directory"/*/.earsift/*.log && exit 1; }
        sleep 1
    done
}

submit_job() { # store, options
    exec ip netns exec "$prefix-$client" env DASK_SCHEDULER_ADDRESS=tls://$scheduler:8786 \
        sh "$root/cluster/node.sh" earsift run "$root/cluster/bucket.toml" --store "$@"
}

assert_job_fails() { # error pattern, store
    if (submit_job "$2") 2>"$work_directory/stderr"; then echo "expected the job to fail with: $1" && exit 1; fi
    grep "$1" "$work_directory/stderr" || { cat "$work_directory/stderr" && exit 1; }
}

assert_same_rows() { # store
    run_on_host $client python - "$input_directory" "$work_directory/local.parquet" "$1" <<'PYTHON'
import sys, pandas

def normalize_rows(rows, root):
    rows = rows.assign(uri=rows.uri.str.removeprefix(root)).drop(columns=["id", "version"], errors="ignore")
    return rows.sort_values(["uri", "member", "occurrence"], ignore_index=True)

input_directory, local_path, store = sys.argv[1:]
remote = normalize_rows(pandas.read_parquet(f"{store}/results"), "s3://earsift/crawl")
pandas.testing.assert_frame_equal(remote, normalize_rows(pandas.read_parquet(local_path), input_directory), check_exact=True)
print(f"{store} has the same {len(remote)} rows as the local run.")
PYTHON
}

ip netns add "$prefix-switch"
run_on_host switch ip link add switch up type bridge
for host in $hosts; do
    mkdir "$work_directory/$host"
    ip netns add "$prefix-$host"
    run_on_host switch ip link add "port${host##*.}" up master switch type veth peer eth0 netns "$prefix-$host"
    run_on_host "$host" sh -c "ip address add $host/24 dev eth0 && ip link set eth0 up && ip link set lo up"
done
# A substitute for ssh, which runs a shell in the host's namespace and home directory.
echo "cd $work_directory/\$1 && HOME=\$PWD exec ip netns exec $prefix-\$1 sh -c \"\$2\"" >"$work_directory/ssh"

run_on_host $s3 weed server -dir="$work_directory/$s3" -ip=127.0.0.1 -s3 -s3.ip.bind=$s3 -s3.port.iceberg=0 \
    -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=0 >"$work_directory/$s3/weed.log" 2>&1 &
sh "$root/cluster/hosts.sh" start $scheduler $worker1 $worker2
wait_for_log $s3 'Start Seaweed S3 API Server' weed.log
run_on_host $client python - "$input_directory" <<'PYTHON'
import pathlib, sys, fsspec

bucket = fsspec.filesystem("s3")
input_directory = pathlib.Path(sys.argv[1])
bucket.mkdir("earsift")
for path in filter(pathlib.Path.is_file, input_directory.rglob("*")):
    bucket.pipe_file(f"earsift/crawl/{path.relative_to(input_directory)}", path.read_bytes())
PYTHON

earsift classify "$input_directory" --workers 1 --out "$work_directory/local.parquet" --quiet
for host in $worker1 $worker2; do wait_for_log "$host" 'Registered to' .earsift/worker.log; done

echo "== An uninterrupted run"
(submit_job s3://earsift/store)
assert_same_rows s3://earsift/store

echo "== Ports that other hosts can reach"
for host in $scheduler $worker1 $worker2; do
    run_on_host "$host" ss -Hltn | awk '$4 !~ /^127/ {print $4}' | xargs echo "$host":
done
grep -h 'Scheduler at\|Start Nanny at\|Start worker at' "$work_directory"/*/.earsift/*.log | grep -o '[a-z]*://[0-9.:]*' | xargs

echo "== A certificate from another authority"
EARSIFT_TLS=$work_directory/untrusted-tls sh "$root/cluster/node.sh" certificates
cp "$work_directory/tls/ca.crt" "$work_directory/untrusted-tls"
(EARSIFT_TLS=$work_directory/untrusted-tls && assert_job_fails 'cannot reach the scheduler' s3://earsift/store)

echo "== A run that is paused at its first shard, while its workers are replaced"
submit_job s3://earsift/interrupted &
job_pid=$!
run_on_host $client python - $job_pid <<'PYTHON'
import os, signal, sys, time, fsspec

bucket = fsspec.filesystem("s3", use_listings_cache=False)
job_pid = int(sys.argv[1])
deadline = time.monotonic() + 120
while not (written_shards := bucket.find("earsift/interrupted/results")) and time.monotonic() < deadline:
    time.sleep(0.02)
os.kill(job_pid, signal.SIGSTOP)
shard_count = len(bucket.find("earsift/store/results"))
print(f"Paused after {len(written_shards)} of about {shard_count} shards.")
assert 0 < len(written_shards) < shard_count
PYTHON
ip netns pids "$prefix-$worker1" | xargs kill -9
kill "$(cat "$work_directory/$worker2/.earsift/worker.pid")"
sh "$root/cluster/hosts.sh" start $scheduler $late_worker
wait_for_log $late_worker 'Registered to' .earsift/worker.log
assert_job_fails "in use by .*process $job_pid" s3://earsift/interrupted
kill -CONT $job_pid
wait $job_pid
assert_same_rows s3://earsift/interrupted
sh "$root/cluster/hosts.sh" stop $scheduler $late_worker
wait_for_log $scheduler 'End scheduler' .earsift/scheduler.log
wait_for_log $late_worker 'End worker' .earsift/worker.log
