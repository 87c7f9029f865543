apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ printf "%s-pipeline" .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "triton-omni.labels" . | nindent 4 }}
data:
  {{- /* JSON is YAML, and quotes every string, so Helm and the server cannot read one differently. */}}
  pipeline.yaml: |
    {{- include "triton-omni.pipeline" . | fromJson | toPrettyJson | nindent 4 }}
