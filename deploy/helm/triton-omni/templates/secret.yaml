{{- if not .Values.tokens.existingSecret }}
{{- $name := printf "%s-tokens" .Release.Name }}
{{- /* An upgrade keeps the tokens: a pod that it replaces must still talk to those that it does not. */}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ quote $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "triton-omni.labels" . | nindent 4 }}
data:
  {{- range list "token" "stage-token" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
