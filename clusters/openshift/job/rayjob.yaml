apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: batch
spec:
  entrypoint: acc map sorter /data/messages.csv --column text --output /data/sorted.csv
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec: # the only node, so the volume may be ReadWriteOnce
      rayStartParams: {dashboard-host: 0.0.0.0}
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: acc-ray}
        spec:
          enableServiceLinks: false # a Service named acc-* would set ACC_* variables
          containers:
            - name: ray-head
              image: acc-ray
              envFrom:
                - configMapRef: {name: acc-node}
                - secretRef: {name: acc-secrets}
              env:
                - {name: ACC_COLLECTIVE_ID, value: batch} # a collective runs on one cluster at a time
                - {name: ACC_CONFIG, value: /data/acc-config.yaml}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "4", memory: 8Gi}
              startupProbe:
                httpGet: {path: /api/healthz, port: 52365}
                timeoutSeconds: 5
                failureThreshold: 30
              readinessProbe: &healthy
                httpGet: {path: /api/healthz, port: 52365}
                timeoutSeconds: 5
                failureThreshold: 12
              livenessProbe: *healthy
              securityContext: &restricted
                runAsNonRoot: true
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
                seccompProfile: {type: RuntimeDefault}
              volumeMounts:
                - {name: data, mountPath: /data}
                - {name: home, mountPath: /home/acc}
                - {name: bootstrap, mountPath: /home/acc/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
          volumes:
            - {name: data, persistentVolumeClaim: {claimName: acc-data}}
            - {name: home, emptyDir: {}}
            - {name: bootstrap, configMap: {name: acc-ray-bootstrap}}
  submitterPodTemplate: # KubeRay fills in the command and the token
    metadata:
      labels: {app.kubernetes.io/part-of: acc-ray}
    spec:
      enableServiceLinks: false
      restartPolicy: Never
      containers:
        - name: submitter
          image: acc-ray
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {cpu: "1", memory: 512Mi}
          securityContext: *restricted
