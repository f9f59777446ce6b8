"""Reports, each a self-contained HTML file.

A report consists of a module that collects its data, a template that extends `base.html`, and the template's scripts.
"""

from pathlib import Path

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
