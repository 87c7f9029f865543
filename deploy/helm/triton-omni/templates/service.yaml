apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "triton-omni.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "triton-omni.selector" (list . "omni") | nindent 4 }}
  ports:
    {{- if not (include "triton-omni.gatewayOnly" .) }}
    - {name: grpc, port: 8001, targetPort: grpc}
    {{- /* Triton has no TLS for HTTP, which would be a way around it. */}}
    {{- if not .Values.tls.existingSecret }}
    - {name: http, port: 8000, targetPort: http}
    {{- end }}
    {{- end }}
    {{- if include "triton-omni.hasGateway" . }}
    - {name: web, port: 9000, targetPort: web}
    {{- end }}
