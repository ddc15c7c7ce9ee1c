"""Configs and weights of other tools, translated to ours."""
