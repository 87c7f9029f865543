{{/* Empty unless the `omni` pods run the gateway. It has no TLS there, and would be a way around Triton's. */}}
{{- define "triton-omni.hasGateway" -}}
{{- if and .Values.gateway.enabled (not .Values.tls.existingSecret) }}true{{ end }}
{{- end }}

{{/* Empty unless the gateway is the one way in, as it is when it has a key. */}}
{{- define "triton-omni.gatewayOnly" -}}
{{- if and (include "triton-omni.hasGateway" .) .Values.gateway.existingSecret }}true{{ end }}
{{- end }}

{{/* The names by which clients may call the `omni` pods over HTTP without a key, as JSON. */}}
{{- define "triton-omni.hosts" -}}
{{- $hosts := .Values.gateway.allowHosts | default list }}
{{- $domain := .Values.clusterDomain | default "cluster.local" }}
{{- range list .Release.Name (include "triton-omni.podName" (list . "omni")) }}
  {{- $qualified := printf "%s.%s" . $.Release.Namespace }}
  {{- $hosts = concat $hosts (list . $qualified (printf "%s.svc" $qualified) (printf "%s.svc.%s" $qualified $domain)) }}
{{- end }}
{{- toJson $hosts }}
{{- end }}
