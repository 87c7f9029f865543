{{/* Empty unless the `omni` pods run the gateway. It has no TLS there, and would be a way around Triton's. */}}
{{- define "triton-omni.hasGateway" -}}
{{- if and .Values.gateway.enabled (not .Values.tls.existingSecret) }}true
{{- else if .Values.gateway.existingSecret }}
  {{- fail "gateway.existingSecret needs gateway.enabled, and no tls.existingSecret; end TLS at an Ingress" }}
{{- end }}
{{- end }}
