version: 1
project: tour
broker:
  url: https://broker:8443
  token: file:/run/exeat/gateway/enrolment.token
  ca_file: /run/exeat/gateway/ca.pem
