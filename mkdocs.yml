# `make docs` builds the API reference from the docstrings, into build/reference.
site_name: streamkit API reference
docs_dir: docs/reference
site_dir: build/reference
use_directory_urls: false
strict: true
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - stages.md
  - streamkit.md
  - modules.md
  - upstream.md
plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            inherited_members: false
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_root_heading: true
            show_source: false
