"""Template filters for the use of limits."""

from django import template

from gpufleet import describe

register = template.Library()
register.filter("use_of", describe.use_of)
register.filter("in_use", describe.in_use)
