site_name: polycast
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions:
  - toc:
      permalink: true
hooks:
  - scripts/mkdocs_hooks.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: {warn_unknown_params: false}
            heading_level: 2
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Overview: index.md
  - Tutorials:
      - tutorials/closed-loop.md
      - tutorials/c-controller.md
      - tutorials/microcontroller.md
      - tutorials/vnnlib.md
      - tutorials/region-of-attraction.md
      - tutorials/pde-residual.md
      - tutorials/casadi.md
      - tutorials/interactions.md
  - How-to guides:
      - guides/models.md
      - guides/frameworks.md
      - guides/taylor.md
      - guides/regions.md
      - guides/approximation.md
      - guides/closed-loops.md
      - guides/derivatives.md
      - guides/dynamics.md
      - guides/polynomials.md
      - guides/export.md
      - guides/firmware.md
      - guides/report.md
      - guides/interactions.md
      - guides/fitting.md
      - guides/machines.md
      - guides/command.md
      - guides/cluster.md
  - Reference:
      - reference/python.md
      - reference/dynamics.md
      - reference/export.md
      - reference/machines.md
      - reference/report.md
      - reference/operators.md
      - reference/formats.md
  - Theory:
      - theory/proof.md
      - theory/linear-bounds.md
      - theory/taylor.md
      - theory/machines.md
  - Development:
      - development/architecture.md
      - development/contributing.md
  - Benchmarks:
      - benchmarks/controllers.md
      - benchmarks/loops.md
      - benchmarks/firmware.md
      - benchmarks/regions.md
      - benchmarks/approximation.md
      - benchmarks/derivatives.md
      - benchmarks/expansion.md
      - benchmarks/machines.md
      - benchmarks/use.md
      - benchmarks/dynamics.md
      - benchmarks/loading.md
      - benchmarks/command.md
      - benchmarks/cluster.md
      - benchmarks/scaling.md
