"""The parts of web_app.py."""
