{{- define "triton-omni.release" -}}
app.kubernetes.io/name: triton-omni
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root and a pod's component. */}}
{{- define "triton-omni.selector" -}}
{{ include "triton-omni.release" (first .) }}
app.kubernetes.io/component: {{ last . | quote }}
{{- end }}

{{- define "triton-omni.labels" -}}
{{ include "triton-omni.release" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | quote }}
{{- end }}

{{/* Takes the root and a pod. All objects that belong to one workload share its name. */}}
{{- define "triton-omni.metadata" -}}
name: {{ (last .).name | quote }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "triton-omni.labels" (first .) | nindent 2 }}
  app.kubernetes.io/component: {{ (last .).component | quote }}
{{- end }}

{{/* Takes the root and a pod's key. Kubernetes allows fewer names than a pipeline does. */}}
{{- define "triton-omni.podName" -}}
{{- $name := printf "%s-%s" (first .).Release.Name (last . | lower | replace "_" "-") }}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,61}[a-z0-9]$" $name) }}
  {{- fail (printf "%q cannot name a Service: it takes up to 63 letters, digits and -, and starts with a letter; rename the release or the stage" $name) }}
{{- end }}
{{- $name }}
{{- end }}
