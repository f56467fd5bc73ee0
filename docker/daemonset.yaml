# One server on each node. Pods there map its tensors through /run/tensord/socket.
#   kubectl create secret generic tensord \
#     --from-literal=token=$(openssl rand -hex 32) --from-literal=admin-token=$(openssl rand -hex 32)
#   kubectl apply -f docker/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tensord
  labels: &labels
    app.kubernetes.io/name: tensord
spec:
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      # A Service named tensord would otherwise fill the environment with TENSORD_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 300 # SIGTERM writes a snapshot.
      tolerations: # The workers that map its tensors run on GPU nodes.
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001 # For the secret.
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: own-folders # The kubelet makes host folders for root.
          image: &image tensord:0.1.0
          command: [chown, "10001:10001", /run/tensord, /var/lib/tensord, /memory]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          resources:
            limits: {cpu: 100m, memory: 32Mi}
          volumeMounts:
            - {name: socket, mountPath: /run/tensord}
            - {name: data, mountPath: /var/lib/tensord}
            - {name: memory, mountPath: /memory}
      containers:
        - name: tensord
          image: *image
          args:
            - serve
            - --place=cpu=4GiB
            - --socket=/run/tensord/socket
            - --socket-group=10001
            - --token-file=/etc/tensord/token
            - --admin-token-file=/etc/tensord/admin-token
            - --data-dir=/var/lib/tensord
            - --memory-dir=/memory
            - --log-format=json
          ports:
            - {name: grpc, containerPort: 7465}
            - {name: http, containerPort: 7466}
            - {name: direct, containerPort: 7467}
          resources: # The capacity and the heap.
            requests: {cpu: "1", memory: 5Gi}
            limits: {cpu: "4", memory: 5Gi}
          startupProbe: # Nothing answers until the snapshot is restored: allow 30 minutes.
            httpGet: &healthz {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: *healthz
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe: # Patient, because a kill ends the drafts that are open.
            httpGet: *healthz
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 12
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/tensord}
            - {name: data, mountPath: /var/lib/tensord}
            - {name: memory, mountPath: /memory}
            - {name: tokens, mountPath: /etc/tensord, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: socket
          hostPath: {path: /run/tensord, type: DirectoryOrCreate}
        - name: data
          hostPath: {path: /var/lib/tensord, type: DirectoryOrCreate}
        - name: memory # An emptyDir would end with the pod.
          hostPath: {path: /dev/shm/tensord, type: DirectoryOrCreate}
        - name: tokens
          secret: {secretName: tensord, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
