"""What the ASGI, WSGI and FastAPI integrations share. Private."""
