"""A Django project with a limit for each user, and a login that counts only failures."""
