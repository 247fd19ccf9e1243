"""Installers for backends that a plain ``pip install`` cannot provide."""
