# The capabilities that come with exeat, written as a team writes its own under `capabilities:`.
# pypi, npm and apt are in registries.py, since their hosts differ from one machine to the next.
# None has a deny rule, which would also take away what an agent's other rules allow.

github-read:
  allow:
    - {host: "api.github.com:443", methods: [GET, HEAD]}
    - host: api.github.com:443
      methods: [POST]
      paths: [/graphql]
      graphql: {operations: [query]}
    - {host: "github.com:443", git: {repos: ["*/*"]}}
    - host: github.com:443
      methods: [GET, HEAD]
      paths:
        - /*/*/archive/**
        - /*/*/raw/**
        - /*/*/releases/download/**
        - /*/*/releases/latest/**
    # Where those redirect. Not *.githubusercontent.com, which has a proxy to any site.
    - {host: "codeload.github.com:443", methods: [GET, HEAD]}
    - {host: "raw.githubusercontent.com:443", methods: [GET, HEAD]}
    - {host: "media.githubusercontent.com:443", methods: [GET, HEAD]}
    - {host: "objects.githubusercontent.com:443", methods: [GET, HEAD]}
    - {host: "release-assets.githubusercontent.com:443", methods: [GET, HEAD]}
    - {host: "github-cloud.githubusercontent.com:443", methods: [GET, HEAD]}

github-write:
  capabilities: [github-read]
  allow:
    - host: github.com:443
      git: {repos: ["*/*"], push: [refs/heads/**], actions: [create, update]}
    - host: api.github.com:443
      methods: [POST]
      paths:
        - /repos/*/*/issues
        - /repos/*/*/issues/*/comments
        - /repos/*/*/issues/*/labels
        - /repos/*/*/issues/*/assignees
        - /repos/*/*/pulls
        - /repos/*/*/pulls/*/comments/**
        - /repos/*/*/pulls/*/reviews/**
        - /repos/*/*/pulls/*/requested_reviewers
    - host: api.github.com:443
      methods: [PATCH]
      paths:
        - /repos/*/*/issues/*
        - /repos/*/*/issues/comments/*
        - /repos/*/*/pulls/*
        - /repos/*/*/pulls/comments/*
    - host: api.github.com:443
      methods: [POST]
      paths: [/graphql]
      graphql:
        operations: [mutation]
        fields:
          - __typename
          - createIssue
          - updateIssue
          - closeIssue
          - reopenIssue
          - addComment
          - updateIssueComment
          - addLabelsToLabelable
          - removeLabelsFromLabelable
          - addAssigneesToAssignable
          - replaceActorsForAssignable
          - createPullRequest
          - updatePullRequest
          - closePullRequest
          - reopenPullRequest
          - markPullRequestReadyForReview
          - convertPullRequestToDraft
          - requestReviews
          - addPullRequestReview
          - addPullRequestReviewThread
          - addPullRequestReviewThreadReply
          - submitPullRequestReview
          - resolveReviewThread

gitlab-read:
  allow:
    - {host: "gitlab.com:443", methods: [GET, HEAD], paths: [/api/v4/**]}
    - host: gitlab.com:443
      methods: [POST]
      paths: [/api/graphql]
      graphql: {operations: [query]}
    - {host: "gitlab.com:443", git: {repos: ["*/*/**"]}}

gitlab-write:
  capabilities: [gitlab-read]
  allow:
    - host: gitlab.com:443
      git: {repos: ["*/*/**"], push: [refs/heads/**], actions: [create, update]}
    # A project is a number or group%2Fname, and the second is also read as two segments.
    - host: gitlab.com:443
      methods: [POST]
      paths:
        - /api/v4/projects/*/issues
        - /api/v4/projects/*/issues/*/notes
        - /api/v4/projects/*/merge_requests
        - /api/v4/projects/*/merge_requests/*/notes
        - /api/v4/projects/*/*/issues
        - /api/v4/projects/*/*/issues/*/notes
        - /api/v4/projects/*/*/merge_requests
        - /api/v4/projects/*/*/merge_requests/*/notes
    - host: gitlab.com:443
      methods: [PUT]
      paths:
        - /api/v4/projects/*/issues/*
        - /api/v4/projects/*/merge_requests/*
        - /api/v4/projects/*/*/issues/*
        - /api/v4/projects/*/*/merge_requests/*

openai:
  allow:
    - host: api.openai.com:443
      methods: [POST]
      paths:
        - /v1/responses/**
        - /v1/chat/completions
        - /v1/completions
        - /v1/embeddings
        - /v1/moderations
    - {host: "api.openai.com:443", methods: [GET], paths: [/v1/models/**, /v1/responses/*]}

anthropic:
  allow:
    - host: api.anthropic.com:443
      methods: [POST]
      paths: [/v1/messages, /v1/messages/count_tokens]
    - {host: "api.anthropic.com:443", methods: [GET], paths: [/v1/models/**]}

web-read:
  allow:
    - {host: "*", methods: [GET, HEAD]}

code-execution: {}
