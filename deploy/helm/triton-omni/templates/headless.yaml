{{- /* By these names the orchestrator finds a stage's pods, gRPC clients find `omni`'s, and Prometheus finds all. */}}
{{- range $pod := include "triton-omni.pods" . | fromJson }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "triton-omni.metadata" (list $ $pod) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "triton-omni.selector" (list $ $pod.component) | nindent 4 }}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
    - {name: metrics, port: 8002, targetPort: metrics}
{{- end }}
