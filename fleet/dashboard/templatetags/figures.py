"""The template filter for a report's figures."""

from django import template

from gpufleet.figures import figure

register = template.Library()
register.filter(figure)
