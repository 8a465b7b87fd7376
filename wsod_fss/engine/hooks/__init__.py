"""Hooks; each works on MMEngine's own runner too."""
