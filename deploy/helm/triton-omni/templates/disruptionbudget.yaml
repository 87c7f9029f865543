{{- if .Values.disruptionBudget.enabled }}
{{- range $pod := include "triton-omni.pods" . | fromJson }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "triton-omni.metadata" (list $ $pod) | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $.Values.disruptionBudget.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "triton-omni.selector" (list $ $pod.component) | nindent 6 }}
{{- end }}
{{- end }}
