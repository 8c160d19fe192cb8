# vllm-gaudi behind bucketwarm, on the bucket file in a ConfigMap. Use it in place of server.yaml.
# Replace the two images, the model and the limits with your own.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: llm
spec:
  serviceName: llm-replicas
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: llm}
  template:
    metadata:
      labels: {app: llm}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      hostIPC: true
      initContainers:
        - name: bucketwarm
          image: bucketwarm:latest
          imagePullPolicy: IfNotPresent
          command: [cp, /usr/local/bin/bucketwarm, /opt/bucketwarm/]
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: bin, mountPath: /opt/bucketwarm}
      containers:
        - name: engine
          image: vllm-gaudi:latest
          imagePullPolicy: IfNotPresent
          command: [/opt/bucketwarm/bucketwarm, run, --engine=vllm-gaudi, --strict, "--admin-addr=:9090", --grace=50s, --]
          args:
            - vllm
            - serve
            - meta-llama/Llama-3.1-8B-Instruct
            - --max-num-seqs=128
            - --max-num-batched-tokens=2048
            - --max-model-len=8192
            # The same KV size at every start keeps both the plan and the recipe cache valid.
            - --num-gpu-blocks-override=3584
          workingDir: /tmp
          env:
            - {name: VLLM_HPU_BUCKET_CFG, value: /etc/bucketwarm/buckets.yaml}
            - {name: BUCKETWARM_RECORD, value: /tmp/live.usage.csv}
            - {name: PT_HPU_RECIPE_CACHE_CONFIG, value: "/cache/recipes,False,8192"}
            - {name: HOME, value: /cache}
            - {name: HABANA_LOGS, value: /tmp/habana}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: hugging-face, key: token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: admin, containerPort: 9090}
          # Half an hour to load the model and warm its graphs.
          startupProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /livez, port: admin}
          resources:
            # These are the figures of Intel's quick start. Fit them to your nodes.
            limits: {habana.ai/gaudi: 1, memory: 409Gi, hugepages-2Mi: 95000Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {add: [SYS_NICE]}
          volumeMounts:
            - {name: bin, mountPath: /opt/bucketwarm, readOnly: true}
            - {name: buckets, mountPath: /etc/bucketwarm, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: bin, emptyDir: {}}
        - {name: buckets, configMap: {name: llm-buckets}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
  # Each replica has its own, since the recipe cache needs file locks that NFS lacks.
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: llm
spec:
  selector: {app: llm}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Gives each replica a name, for the planning Job and for Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: llm-replicas
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: llm}
  ports:
    - {name: admin, port: 9090, targetPort: admin}
