site_name: hpcpar
site_dir: build/site
theme: readthedocs
strict: true
hooks: [docs/site.py]
exclude_docs: |
  site.py
  __pycache__/
validation: { anchors: warn, omitted_files: warn, unrecognized_links: warn }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: ["docs/site.py:FenceExamples"]
            show_root_heading: true
            show_source: false
            inherited_members: false
            docstring_options: { warnings: false }
nav:
  - index.md
  - Using the library:
      - install.md
      - tutorial.md
      - concepts.md
      - kernels.md
      - checkpoints.md
      - time-series.md
      - nests.md
      - particles.md
      - fft.md
      - poisson.md
      - attention.md
      - pipelines.md
  - Solvers:
      - tsunami.md
      - floods.md
      - tsunami-validation.md
      - bundle.md
      - sfm.md
      - voronoi.md
      - flux.md
      - maxcut.md
      - language-models.md
  - Running:
      - cluster.md
      - gpu.md
      - ensembles.md
      - tables.md
      - performance.md
  - Reference:
      - api.md
      - reference.md
      - architecture.md
      - contributing.md
