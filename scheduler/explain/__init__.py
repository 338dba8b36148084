"""Explanations of decisions, made from the same arrays as the decisions."""
