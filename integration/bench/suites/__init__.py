"""Each module here is a suite, whose docstring's first line is its heading.

A suite's parts are its `@part` functions; `launch.py` has examples. Each runs in a process and a
scratch folder of its own, and should take well under a minute.
"""
