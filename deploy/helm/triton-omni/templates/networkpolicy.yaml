{{- if and .Values.networkPolicy.enabled (eq .Values.shape "split") }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ printf "%s-stages" .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "triton-omni.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "triton-omni.release" . | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: NotIn, values: [omni]}
  policyTypes: [Ingress]
  {{- /* HTTP needs no rule: probes come from the pod's own node, which no policy shuts out. */}}
  ingress:
    - ports: [{port: 8001}]
      from:
        - podSelector:
            matchLabels:
              {{- include "triton-omni.selector" (list . "omni") | nindent 14 }}
    - ports: [{port: 8002}]
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
{{- if and .Values.networkPolicy.enabled (include "triton-omni.gatewayOnly" .) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ printf "%s-omni" .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "triton-omni.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "triton-omni.selector" (list . "omni") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9000}]
    - ports: [{port: 8002}]
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- with .Values.networkPolicy.tritonFrom }}
    - ports: [{port: 8000}, {port: 8001}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
