apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ printf "%s-pipeline" .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "triton-omni.labels" . | nindent 4 }}
data:
  pipeline.yaml: |
    {{- include "triton-omni.pipelineFile" . | trim | nindent 4 }}
