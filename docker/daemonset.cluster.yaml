# Makes the servers of daemonset.yaml one cluster. Put your etcd's endpoints below, and then:
#   kubectl create secret generic tensord-etcd \
#     --from-file=ca.pem --from-file=client.pem --from-file=client.key
#   kubectl patch daemonset tensord --patch-file docker/daemonset.cluster.yaml
# Use an etcd of its own, not the one that Kubernetes runs on.
spec:
  minReadySeconds: 60 # In a rolling update, lets repair finish before the next server stops.
  template:
    spec:
      containers:
        - name: tensord
          env:
            - name: TENSORD_ETCD
              value: https://etcd-0.etcd:2379,https://etcd-1.etcd:2379,https://etcd-2.etcd:2379
            - {name: TENSORD_ETCD_CA, value: /etc/tensord-etcd/ca.pem}
            - {name: TENSORD_ETCD_CERT, value: /etc/tensord-etcd/client.pem}
            - {name: TENSORD_ETCD_KEY, value: /etc/tensord-etcd/client.key}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: TENSORD_ADVERTISE, value: "$(POD_IP):7465"}
          volumeMounts:
            - {name: etcd, mountPath: /etc/tensord-etcd, readOnly: true}
      volumes:
        - name: etcd
          secret: {secretName: tensord-etcd, defaultMode: 0440}
