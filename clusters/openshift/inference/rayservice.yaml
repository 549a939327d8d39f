apiVersion: ray.io/v1
kind: RayService
metadata:
  name: inference
spec:
  # From `acc inference render`, for the acc-config.yaml in this folder.
  serveConfigV2: |
    applications:
    - name: acc-sol-01
      route_prefix: /sol-01
      import_path: ray.serve.llm:build_openai_app
      args:
        llm_configs:
        - model_loading_config:
            model_id: Qwen/Qwen2.5-7B-Instruct
            model_source: Qwen/Qwen2.5-7B-Instruct
          engine_kwargs:
            tensor_parallel_size: 1
            enable_prefix_caching: true
            enable_auto_tool_choice: true
            tool_call_parser: hermes
          deployment_config:
            autoscaling_config:
              min_replicas: 1
              max_replicas: 4
              target_ongoing_requests: 32
          accelerator_type: L40S
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      securityContext: &restricted
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
    headGroupSpec:
      rayStartParams: {dashboard-host: 0.0.0.0, num-cpus: "0"}
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: acc-ray}
        spec:
          enableServiceLinks: false # a Service named vllm would set VLLM_PORT
          containers:
            - name: ray-head
              image: acc-ray-vllm
              envFrom: &settings
                - configMapRef: {name: acc-node}
                - secretRef: {name: acc-hugging-face, optional: true}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: serve, containerPort: 8000}
                - {name: dashboard, containerPort: 8265}
              resources:
                requests: {cpu: "1", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              startupProbe: &starting
                httpGet: {path: /api/healthz, port: 52365}
                timeoutSeconds: 5
                failureThreshold: 30
              readinessProbe: &healthy
                httpGet: {path: /api/healthz, port: 52365}
                timeoutSeconds: 5
                failureThreshold: 12
              livenessProbe: *healthy
              securityContext: *restricted
              volumeMounts:
                - {name: home, mountPath: /home/acc}
                - {name: bootstrap, mountPath: /home/acc/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
          volumes:
            - {name: home, emptyDir: {}}
            - {name: bootstrap, configMap: {name: acc-ray-bootstrap}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        # So that the autoscaler knows the kind of GPU before a pod exists.
        rayStartParams: {resources: '"{\"accelerator_type:L40S\": 1}"'}
        template:
          metadata:
            labels: {app.kubernetes.io/part-of: acc-ray}
          spec:
            enableServiceLinks: false
            nodeSelector: {nvidia.com/gpu.product: NVIDIA-L40S}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: acc-ray-vllm
                envFrom: *settings
                ports:
                  - {name: serve, containerPort: 8000}
                resources:
                  requests: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "8", memory: 24Gi, nvidia.com/gpu: "1"}
                startupProbe: *starting
                readinessProbe: # Serve's proxy, so that a pod gets requests only while it can take them
                  httpGet: {path: /-/healthz, port: 8000}
                  timeoutSeconds: 5
                  periodSeconds: 5
                  failureThreshold: 1
                livenessProbe: *healthy
                securityContext: *restricted
                volumeMounts:
                  - {name: home, mountPath: /home/acc}
            volumes:
              - {name: home, emptyDir: {}}
