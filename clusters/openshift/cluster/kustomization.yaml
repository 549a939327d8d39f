apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - raycluster.yaml
  - podmonitor.yaml
  - ../../monitoring
components:
  - ../images
generatorOptions:
  disableNameSuffixHash: true
configMapGenerator:
  - name: acc-collective
    literals:
      - ACC_COLLECTIVE_ID=sol-01
      - ACC_METRICS_ADDRESS=0.0.0.0:9464
      # - OTEL_EXPORTER_OTLP_ENDPOINT=http://YOUR-COLLECTOR:4318
