# Submits the job in the ConfigMap `earsift-job` to the cluster in cluster.yaml.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: earsift-nightly
spec:
  schedule: "30 2 * * *"
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 43200 # a missed run may start up to 12 h late
  jobTemplate:
    spec:
      # Retries follow after 10 s, 20 s, 40 s and so on, over 10 minutes in total. That exceeds a killed pod's
      # lease and a short outage, and each retry resumes from the finished shards.
      backoffLimit: 6
      activeDeadlineSeconds: 82800 # 23 h, so that a hung run does not block the next one
      podReplacementPolicy: Failed # a terminating pod still holds the lease
      podFailurePolicy:
        rules:
          - action: FailJob # exit code 2 is a usage error, which a retry cannot fix
            onExitCodes: {operator: In, values: [2]}
          - action: Ignore # an eviction does not count toward backoffLimit
            onPodConditions: [{type: DisruptionTarget}]
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext: {runAsNonRoot: true}
          containers:
            - name: earsift
              image: registry.example.org/earsift:0.3.0
              args: [earsift, run, /jobs/bucket.toml]
              env:
                - {name: DASK_SCHEDULER_ADDRESS, value: "tls://earsift-scheduler:8786"}
              envFrom:
                - secretRef: {name: earsift-s3}
              resources:
                requests: {cpu: 500m, memory: 1Gi}
              volumeMounts:
                - {name: tls, mountPath: /etc/earsift/tls, readOnly: true}
                - {name: job, mountPath: /jobs, readOnly: true}
          volumes:
            - name: tls
              secret: {secretName: earsift-tls}
            - name: job
              configMap: {name: earsift-job}
