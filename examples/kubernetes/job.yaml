apiVersion: batch/v1
kind: Job
metadata:
  name: review
  namespace: agents
spec:
  template:
    metadata:
      annotations:
        exeat.dev/agent: reviewer
        exeat.dev/task: PR-42
    spec:
      restartPolicy: Never
      containers:
        - name: agent
          image: curlimages/curl:8.11.1
          args:
            - --header
            - "Authorization: Bearer $(GITHUB_TOKEN)"
            - https://api.github.com/repos/acme/app/pulls/42
