# A cluster for the Dask operator. cluster/README.md describes how to create the two secrets.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: earsift
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true}
      containers:
        - name: scheduler
          image: registry.example.org/earsift:0.3.0
          # The operator calls this port when it scales down. It serves /health and static files, and no data.
          args: [scheduler, --dashboard-address, ":8787"]
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          volumeMounts:
            - {name: tls, mountPath: /etc/earsift/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: earsift-tls}
    service:
      type: ClusterIP
      selector: {dask.org/cluster-name: earsift, dask.org/component: scheduler}
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
  worker:
    replicas: 8
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true}
      containers:
        - name: worker
          image: registry.example.org/earsift:0.3.0
          # By default, Dask would divide the container's memory by the node's cores.
          args: [worker, --nworkers, "1", --memory-limit, 1536MiB, --name, $(DASK_WORKER_NAME)]
          env:
            # Overrides the tcp:// address that the operator would set.
            - {name: DASK_SCHEDULER_ADDRESS, value: "tls://earsift-scheduler:8786"}
          envFrom:
            - secretRef: {name: earsift-s3}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: tls, mountPath: /etc/earsift/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: earsift-tls}
