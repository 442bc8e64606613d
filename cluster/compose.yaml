# A scheduler, two workers and an S3 server on one machine. Only S3 is published, and only on loopback.
# cluster/README.md has the commands.
name: earsift

x-credentials: &credentials
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?choose a key for the S3 server}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?choose a secret for the S3 server}

x-node: &node
  image: earsift
  pull_policy: never
  init: true
  volumes: ["tls:/etc/earsift/tls:ro"]
  environment:
    <<: *credentials
    AWS_ENDPOINT_URL: http://s3:8333
    DASK_SCHEDULER_ADDRESS: tls://scheduler:8786
  depends_on:
    certificates: {condition: service_completed_successfully}

services:
  certificates:
    image: earsift
    build: {context: .., dockerfile: cluster/Dockerfile}
    command: [certificates]
    volumes: ["tls:/etc/earsift/tls"]

  scheduler:
    <<: *node
    command: [scheduler]
    restart: unless-stopped

  worker:
    <<: *node
    command: [worker, --nworkers, "1"]
    restart: unless-stopped
    deploy:
      replicas: 2
      resources:
        limits: {cpus: "1", memory: 2G}

  job:
    <<: *node
    profiles: [job]
    command: [earsift, run, /jobs/bucket.toml]
    volumes: ["tls:/etc/earsift/tls:ro", "./bucket.toml:/jobs/bucket.toml:ro"]

  s3:
    image: chrislusf/seaweedfs:4.18
    # The master, volume and filer ports have no authentication, so they bind to the container's loopback.
    command:
      - server
      - -ip=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
    environment: *credentials
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["objects:/data"]
    restart: unless-stopped

volumes:
  tls:
  objects:
