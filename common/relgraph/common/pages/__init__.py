"""The HTML renderer and the templates that the reports and the server's live page share.

Only this subpackage depends on jinja2, and the clients never import it.
"""
