# Adds up the usage of the replicas in pinned.yaml, and plans from it.
# The log of the last container is the new bucket file.
apiVersion: batch/v1
kind: Job
metadata:
  name: llm-plan
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 65534}
      initContainers:
        - name: merge
          image: bucketwarm:latest
          imagePullPolicy: IfNotPresent
          command:
            - /usr/local/bin/bucketwarm
            - merge
            - http://llm-0.llm-replicas:9090/usage
            - http://llm-1.llm-replicas:9090/usage
            - --output=/data/fleet.usage.csv
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: data, mountPath: /data}
        - name: plan
          image: bucketwarm:latest
          imagePullPolicy: IfNotPresent
          command: [/usr/local/bin/bucketwarm, plan, /data/fleet.usage.csv, --output=/data/buckets.yaml]
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: data, mountPath: /data}
      containers:
        - name: print
          image: bucketwarm:latest
          imagePullPolicy: IfNotPresent
          command: [cat, /data/buckets.yaml]
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
      volumes:
        - {name: data, emptyDir: {}}
