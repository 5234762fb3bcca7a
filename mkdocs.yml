site_name: jaxretro
site_description: Retrofit deterministic PDE simulators into calibrated ensemble models, in JAX.
site_dir: build/manual
use_directory_urls: false  # so that the site also opens from the disk

nav:
  - index.md
  - Start:
      - installing.md
      - tutorial.md
      - pytorch_tutorial.md
      - method.md
  - Models:
      - pytorch.md
      - converting.md
      - walrus.md
      - lola.md
      - poseidon.md
      - own_model.md
      - plugins.md
  - How to:
      - data.md
      - layouts.md
      - describing.md
      - symmetries.md
      - training.md
      - forecasting.md
      - calibration.md
      - evaluation.md
      - scores.md
      - memory.md
      - scale.md
      - clusters.md
      - experiments.md
  - Measurements:
      - demo.md
      - rayleigh_benard.md
      - pytorch_models.md
      - results.md
      - study.md
      - performance.md
  - Reference:
      - reference.md
      - api.md
      - architecture.md
      - contributing.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_root_heading: true
            show_source: false
            docstring_section_style: list

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.superfences:
      custom_fences:  # GitHub's form of an equation
        - name: math
          class: arithmatex
          format: !!python/object/apply:pymdownx.arithmatex.arithmatex_fenced_format {kwds: {mode: generic}}

# The reader's browser fetches this, to typeset the equations. Building needs no network.
extra_javascript:
  - {path: "https://cdn.jsdelivr.net/npm/mathjax@3.2.2/es5/tex-mml-chtml.js", async: true}
