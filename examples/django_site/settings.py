import os

SECRET_KEY = os.environ["DJANGO_SECRET_KEY"]
ALLOWED_HOSTS = ["127.0.0.1"]
ROOT_URLCONF = "examples.django_site.urls"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": os.environ.get("DJANGO_DATABASE", "site.sqlite3"),
    }
}
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions"]
MIDDLEWARE = [
    "corsheaders.middleware.CorsMiddleware",  # first, so that a page may read a refusal
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "shardgate.django.RateLimitMiddleware",
]
REST_FRAMEWORK = {"DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"]}
CORS_ALLOWED_ORIGINS = ["http://127.0.0.1:3000"]
CORS_EXPOSE_HEADERS = ["Retry-After", "RateLimit", "RateLimit-Policy"]

SHARDGATE = {
    "limiter": "examples.django_site.limits.limiter",
    "trusted_proxies": ["127.0.0.1"],
    "resource": "site",
    "consume": {"requests": 1},
    "key": "shardgate.django.user_key",
    "exempt_paths": ["/health", "/login"],
}
