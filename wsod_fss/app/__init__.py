"""The browser app: a local server over a project directory, and its static page."""
