site_name: jaxrob
theme: readthedocs
strict: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            merge_init_into_class: true
            docstring_options: {warnings: false}
nav:
  - index.md
  - Guides: [scoring.md, composite.md, mixed.md, formula-fits.md, simulation.md, waiting.md, tables.md, from-r.md]
  - Mathematics: [inference-methods.md, mixed-methods.md]
  - Reference: [api.md, benchmarks.md, code.md]
