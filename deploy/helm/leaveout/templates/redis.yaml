{{- if not .Values.redis.url }}
{{- $name := print (include "leaveout.name" .) "-redis" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "leaveout.labels" (list . "redis") | nindent 4 }}
spec:
  replicas: 1
  # Two at once would each grant a build's lease.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "leaveout.selector" (list . "redis") | nindent 6 }}
  template:
    metadata:
      # Without the version, so that upgrading the server does not empty the cache.
      labels: {{- include "leaveout.selector" (list . "redis") | nindent 8 }}
    spec:
      {{- include "leaveout.podSecurity" 999 | nindent 6 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.bundled.image }}
          command:
            - redis-server
            - --requirepass
            - $(REDIS_PASSWORD)
            - --save
            - ""
            - --maxmemory
            - {{ quote .Values.redis.bundled.maxmemory }}
            - --maxmemory-policy
            - allkeys-lru
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "leaveout.redisSecret" . | quote }}, key: password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
          resources: {{- toYaml .Values.redis.bundled.resources | nindent 12 }}
          {{- include "leaveout.containerSecurity" . | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "leaveout.labels" (list . "redis") | nindent 4 }}
spec:
  selector: {{- include "leaveout.selector" (list . "redis") | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- if not .Values.redis.existingSecret }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "leaveout.labels" (list . "redis") | nindent 4 }}
data:
  password: {{ include "leaveout.kept" (list . $name "password") }}
{{- end }}
{{- end }}
