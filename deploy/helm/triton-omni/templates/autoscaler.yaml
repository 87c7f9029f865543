{{- range $pod := include "triton-omni.pods" . | fromJson }}
{{- with $pod.autoscaling }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "triton-omni.metadata" (list $ $pod) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: {{ $pod.kind }}, name: {{ quote $pod.workload }}}
  minReplicas: {{ int $pod.replicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: triton_omni_stage_queue}
        target: {type: AverageValue, averageValue: {{ .targetQueue | default 2 | quote }}}
  behavior:
    {{- /* Pods that just keep up have no queue either, and one takes minutes to come back. */}}
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
{{- end }}
{{- end }}
