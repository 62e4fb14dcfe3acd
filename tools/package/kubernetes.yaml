# Three relays. Push the image to your registry and name it below, and make the secret first:
#
#   bruit keygen > cluster.key; openssl rand -hex 24 > token
#   kubectl create secret generic bruit --from-file=cluster.key,token,tls.crt,tls.key
#
# The certificate must bear the name `bruit`. Clients connect to tls://bruit:4222 with the token.
apiVersion: v1
kind: Service
metadata:
  name: bruit
spec:
  selector: {app.kubernetes.io/name: bruit}
  ports:
    - {name: nats, port: 4222}
---
apiVersion: v1
kind: Service
metadata:
  name: bruit-peers
spec:
  clusterIP: None
  # A pod becomes ready by finding the others, so their names must not wait for that.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: bruit}
  ports:
    - {name: gossip-udp, port: 7740, protocol: UDP}
    - {name: gossip-tcp, port: 7740}
    - {name: admin, port: 7741}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: bruit
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: bruit}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: bruit
spec:
  serviceName: bruit-peers
  replicas: 3
  # A pod that is alone is not ready, and must not keep the others from being replaced.
  podManagementPolicy: Parallel
  minReadySeconds: 5
  selector:
    matchLabels: {app.kubernetes.io/name: bruit}
  template:
    metadata:
      labels: {app.kubernetes.io/name: bruit}
    spec:
      # Longer than drain_timeout.
      terminationGracePeriodSeconds: 30
      # A service called bruit would define BRUIT_* variables.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        # It forbids io_uring, so the node runs on epoll.
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: bruit}
      containers:
        - name: bruit
          image: localhost/bruit:0.1.0
          env:
            - {name: BRUIT_LISTEN, value: "0.0.0.0:7740"}
            # Three seeds serve any number of replicas.
            - {name: BRUIT_SEED, value: "bruit-0.bruit-peers:7740,bruit-1.bruit-peers:7740,bruit-2.bruit-peers:7740"}
            - {name: BRUIT_KEY_FILE, value: "/etc/bruit/cluster.key"}
            - {name: BRUIT_CLIENT, value: "0.0.0.0:4222"}
            - {name: BRUIT_CLIENT_TOKEN_FILE, value: "/etc/bruit/token"}
            - {name: BRUIT_CLIENT_TLS_CERT, value: "/etc/bruit/tls.crt"}
            - {name: BRUIT_CLIENT_TLS_KEY, value: "/etc/bruit/tls.key"}
            - {name: BRUIT_CLIENT_TOTAL_PENDING, value: "256MiB"}
            - {name: BRUIT_ADMIN, value: "0.0.0.0:7741"}
            - {name: BRUIT_LOG_FORMAT, value: "json"}
          ports:
            - {name: nats, containerPort: 4222}
            - {name: admin, containerPort: 7741}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          # The node starts a shard for each CPU of the limit.
          resources:
            requests: {cpu: "1", memory: 1536Mi}
            limits: {cpu: "1", memory: 1536Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /etc/bruit, readOnly: true}
            - {name: data, mountPath: /var/lib/bruit}
      volumes:
        - name: secrets
          secret: {secretName: bruit, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
