"""Every option, declared once as a keyword and a flag. Standard library only, for a quick --help."""
