# For django_site and flask_site.py.
resources:
  site:
    requests: 10/hour
  reports:
    requests: 2/hour
  login-by-address:
    failures: 5/hour
  login-by-name:
    failures: 3/hour
