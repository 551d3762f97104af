"""Errors, logging, files, hardware and threads."""

VERSION = "0.5.0"
