apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: sol-01
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token} # KubeRay makes the token, in a Secret with the cluster's name
  headGroupSpec:
    rayStartParams: {dashboard-host: 0.0.0.0, num-cpus: "0"}
    template:
      metadata:
        labels: {app.kubernetes.io/part-of: acc-ray}
      spec:
        enableServiceLinks: false # a Service named acc-* would set ACC_* variables
        shareProcessNamespace: true # Ray knows a driver by its process id
        containers:
          - name: ray-head # KubeRay takes the first container for Ray's
            image: acc-ray
            envFrom: &settings
              - configMapRef: {name: acc-node}
              - configMapRef: {name: acc-collective}
              - secretRef: {name: acc-secrets}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: serve, containerPort: 8000}
              - {name: dashboard, containerPort: 8265}
              - {name: acc-metrics, containerPort: 9464}
              - {name: client, containerPort: 10001}
            resources:
              requests: {cpu: "1", memory: 6Gi}
              limits: {cpu: "2", memory: 6Gi}
            startupProbe: &starting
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
              - {name: ray, mountPath: /tmp/ray}
              - {name: home, mountPath: /home/acc}
              - {name: bootstrap, mountPath: /home/acc/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
          # It exits until Ray is up, and Kubernetes starts it again. It has no probe, since the head must be
          # ready before there is a collective.
          - name: keeper
            image: acc-ray
            command: [acc, keep]
            envFrom: *settings
            env: # KubeRay gives these to Ray's containers only
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: sol-01, key: auth_token}
            resources:
              requests: {cpu: 100m, memory: 1Gi}
              limits: {cpu: "1", memory: 1Gi}
            securityContext: *restricted
            volumeMounts:
              - {name: ray, mountPath: /tmp/ray}
              - {name: home, mountPath: /home/acc}
        volumes:
          - {name: ray, emptyDir: {}}
          - {name: home, emptyDir: {}}
          - {name: bootstrap, configMap: {name: acc-ray-bootstrap}}
  workerGroupSpecs:
    - groupName: agents
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: acc-ray}
        spec:
          enableServiceLinks: false
          containers:
            - name: ray-worker
              image: acc-ray
              envFrom: *settings
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {cpu: "2", memory: 4Gi}
              startupProbe: *starting
              readinessProbe: *healthy
              livenessProbe: *healthy
              securityContext: *restricted
              volumeMounts:
                - {name: home, mountPath: /home/acc}
          volumes:
            - {name: home, emptyDir: {}}
