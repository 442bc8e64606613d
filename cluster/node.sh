#!/bin/sh
# Run one node of a Dask cluster with mutual TLS.
#
#   node.sh certificates               create a CA and one certificate, unless they exist (OpenSSL 1.1.1 or later)
#   node.sh scheduler [OPTION...]      dask scheduler
#   node.sh worker [OPTION...]         dask worker, with one process for each core
#   node.sh earsift ARGUMENT...        the client, as in: node.sh earsift run nightly.toml
#
# EARSIFT_TLS is the directory of ca.crt, tls.crt and tls.key. DASK_SCHEDULER_ADDRESS is tls://HOST:8786.
set -eu
tls=${EARSIFT_TLS:-$HOME/.earsift/tls}

create_certificates() {
    [ ! -f "$tls/tls.crt" ] || return 0
    umask 077
    mkdir -p "$tls"
    cd "$tls"
    trap 'rm -f ca.key tls.csr tls.ext tls.new' EXIT # without ca.key, no further certificate can be signed
    set -- req -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256
    openssl "$@" -x509 -days 825 -subj /CN=earsift-authority -keyout ca.key -out ca.crt \
        -addext keyUsage=critical,keyCertSign
    # The request is created and signed in two steps, because `req -CA` needs OpenSSL 3.
    openssl "$@" -subj /CN=earsift -keyout tls.key -out tls.csr
    printf '%s\n' basicConstraints=critical,CA:FALSE extendedKeyUsage=serverAuth,clientAuth \
        subjectKeyIdentifier=hash authorityKeyIdentifier=keyid >tls.ext
    openssl x509 -req -days 825 -in tls.csr -extfile tls.ext -CA ca.crt -CAkey ca.key -set_serial 1 -out tls.new
    mv tls.new tls.crt
}

require_tls() {
    for file in ca.crt tls.crt tls.key; do
        [ -r "$tls/$file" ] || { echo "cannot read $tls/$file; run: $0 certificates" >&2 && exit 2; }
    done
    comm=DASK_DISTRIBUTED__COMM_
    export "${comm}_REQUIRE_ENCRYPTION=True" "${comm}_DEFAULT_SCHEME=tls" "${comm}_TLS__CA_FILE=$tls/ca.crt"
    for role in SCHEDULER WORKER CLIENT; do
        export "${comm}_TLS__${role}__CERT=$tls/tls.crt" "${comm}_TLS__${role}__KEY=$tls/tls.key"
    done
    # Dask's HTTP port requires no certificate, so it binds to loopback by default, and serves only
    # /health and the style sheets that --dashboard needs.
    export DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES='["distributed.http.health", "distributed.http.statics"]'
    export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='["distributed.http.health"]'
}

set_worker_environment() {
    # The nanny would otherwise replace earsift's allocator settings with Dask's.
    DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON=$(
        python -c 'from earsift.process_settings import WORKER_ENVIRONMENT; print(WORKER_ENVIRONMENT)'
    )
    export DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON
}

role=${1:-}
case $role in
certificates) create_certificates ;;
scheduler)
    shift
    require_tls
    exec dask scheduler --preload earsift.cluster.tls --protocol tls --no-dashboard --dashboard-address 127.0.0.1:0 "$@"
    ;;
worker)
    shift
    require_tls
    set_worker_environment
    cores=$(python -c 'from dask.system import CPU_COUNT; print(CPU_COUNT)') # respects cgroup limits
    exec dask worker --preload earsift.cluster.tls \
        --nthreads 1 --nworkers "$cores" --no-dashboard --dashboard-address 127.0.0.1:0 "$@"
    ;;
earsift)
    require_tls
    exec "$@"
    ;;
*) sed -n '2,9s/^# \{0,1\}//p' "$0" >&2 && exit 2 ;;
esac
