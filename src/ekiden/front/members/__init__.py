"""Clusters whose members are started separately: how a front and a member find and trust each other."""
