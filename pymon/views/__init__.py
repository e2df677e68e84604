"""Shows results as text, JSON, HTML and images. Views format, and judge nothing.

A view such as `summary`, `usage` or `top` builds a `page`, which `terminal` or `html` renders.
`panels` builds a `figure`, which `html` or `image` draws. Import the module that you need: some
load numpy or matplotlib.
"""
