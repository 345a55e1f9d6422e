"""A Flask site with a limit for each user, and a login that counts only failures."""

import os

from flask import Flask, abort, request, session
from werkzeug.security import check_password_hash, generate_password_hash

from shardgate import RateLimiter
from shardgate.flask import add_error_handlers, rate_limit

limiter = RateLimiter(os.environ["SHARDGATE_TABLE"], timeout=10)
app = Flask(__name__)
app.secret_key = os.environ["FLASK_SECRET_KEY"]
add_error_handlers(app)

PASSWORDS = {name: generate_password_hash(f"{name}'s password") for name in ("ada", "bob")}
PROXIES = ["127.0.0.1"]


def login_limit(resource, **options):
    """Each try is charged first, so guesses sent at once cannot outrun the limit."""
    return rate_limit(
        limiter,
        resource=resource,
        consume={"failures": 1},
        refund_if=lambda status: status == 200,
        trusted_proxies=PROXIES,
        **options,
    )


def user_key(request):
    return f"user-{session['user']}" if "user" in session else None


@app.post("/login")
@login_limit("login-by-address")
@login_limit("login-by-name", key=lambda request: "name-" + request.form["username"].casefold())
def login():
    name = request.form["username"]
    if name not in PASSWORDS or not check_password_hash(PASSWORDS[name], request.form["password"]):
        abort(401)
    session["user"] = name
    return {"user": name}


@app.get("/whoami")
@rate_limit(
    limiter, resource="site", consume={"requests": 1}, key=user_key, trusted_proxies=PROXIES
)
def whoami():
    return {"user": session.get("user", "")}
