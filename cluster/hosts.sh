#!/bin/sh
# Start or stop a cluster with TLS on hosts that are accessible by ssh.
#
#   hosts.sh start|stop SCHEDULER_HOST WORKER_HOST...
#
# Each host needs earsift on the PATH of a command run by ssh, and its own access to the inputs and the store.
# Certificates, logs and process ids are stored in ~/.earsift on each host. EARSIFT_SSH replaces `ssh`, and
# EARSIFT_WORKER_OPTIONS is passed to `dask worker`.
set -eu
node=$(dirname "$0")/node.sh
export EARSIFT_TLS="${EARSIFT_TLS:-$HOME/.earsift/tls}"

run_remote() {
    ${EARSIFT_SSH:-ssh} "$@"
}

# Print a remote command that tests whether a role is running. Pids are reused, so it checks the command line.
print_running_test() {
    echo "pid=\$(cat .earsift/$1.pid 2>/dev/null) && ps -o args= -p \"\$pid\" | grep -q 'dask $1'"
}

start_node() { # host, role, options
    for file in "$EARSIFT_TLS/ca.crt" "$EARSIFT_TLS/tls.crt" "$EARSIFT_TLS/tls.key" "$node"; do
        # Write to a temporary name, because the source and the destination may be the same file.
        copy=.earsift/tls/$(basename "$file")
        run_remote "$1" "umask 077 && mkdir -p .earsift/tls && cat >$copy.new && mv $copy.new $copy" <"$file"
    done
    run_remote "$1" "command -v dask >/dev/null || { echo '$1 has no dask on its PATH' >&2; exit 2; }
        if $(print_running_test "$2"); then echo '$1 already runs a $2'; exit; fi
        EARSIFT_TLS=\$PWD/.earsift/tls nohup sh .earsift/tls/node.sh $2 $3 >.earsift/$2.log 2>&1 </dev/null &
        echo \$! >.earsift/$2.pid"
}

stop_node() { # host, role
    run_remote "$1" "if $(print_running_test "$2"); then kill \"\$pid\"; fi; rm -f .earsift/$2.pid"
}

[ $# -ge 3 ] || set -- help -
action=$1 scheduler=$2
shift 2
address=tls://${scheduler#*@}:8786
case $action in
start)
    sh "$node" certificates
    start_node "$scheduler" scheduler ""
    for host; do start_node "$host" worker "$address ${EARSIFT_WORKER_OPTIONS:-}"; done
    echo "submit with: DASK_SCHEDULER_ADDRESS=$address $node earsift run JOB.toml"
    ;;
stop)
    for host; do stop_node "$host" worker; done
    stop_node "$scheduler" scheduler
    ;;
*) sed -n '2,8s/^# \{0,1\}//p' "$0" >&2 && exit 2 ;;
esac
