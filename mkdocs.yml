# `make docs` builds this into build/manual. The site needs no network and no web server.
site_name: pymon
use_directory_urls: false
exclude_docs: /site/
hooks:
  - docs/site/reference.py
  - docs/site/search.py
# The themes that come with MkDocs cannot search a site that is opened from a file.
theme:
  name: null
  custom_dir: docs/site/theme
  search_index_only: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc:
      permalink: "#"
      toc_depth: 3

nav:
  - Start here: index.md
  - What is supported: supported.md
  - For researchers:
      - guide/first-job.md
      - guide/idle.md
      - guide/stuck.md
      - guide/died.md
      - guide/finish.md
      - guide/fix.md
      - guide/sweep.md
      - guide/without-plugin.md
      - guide/own-tools.md
  - For admins:
      - admins/install.md
      - admins/policy.md
      - admins/promises.md
      - admins/costs.md
      - admins/reports.md
      - admins/upgrade.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/findings.md
      - reference/data.md
      - reference/python.md
      - reference/json.md
      - reference/recording.md
      - reference/summary.md
      - reference/views.md
      - reference/stacks.md
      - reference/guard.md
      - reference/output.md
      - reference/metrics.md
      - reference/compare.md
      - reference/export.md
      - reference/logs.md
      - reference/traces.md
      - reference/many-jobs.md
      - reference/sites.md
      - performance.md
  - For developers:
      - developers/architecture.md
      - developers/safety.md
      - developers/sampler.md
      - developers/diagnosis.md
      - developers/testbed.md
      - developers/simulator.md
      - developers/real-gpu.md
