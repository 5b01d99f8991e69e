"""Verdicts in; sentences, tables, figures and pages out."""
