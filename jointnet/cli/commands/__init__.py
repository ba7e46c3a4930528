"""One module per command, with `add_arguments` and `run`. The module's docstring is the command's help text.

Slow imports are inside `run`, because they dominate the run time of a short command.
"""
