site_name: trainkeel
strict: true
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Tutorials:
      - tutorial-potential.md
      - tutorial-simulation.md
      - tutorial-property.md
      - tutorial-genome.md
      - tutorial-borzoi.md
      - own-loop.md
      - own-model.md
  - Guides:
      - data.md
      - file-formats.md
      - genomes.md
      - variants.md
      - runs.md
      - fine-tuning.md
      - guard.md
      - audit.md
      - cluster.md
      - deployment.md
      - troubleshooting.md
  - Switching:
      - deepmd.md
      - mace.md
      - matgl.md
      - baskerville.md
  - Reference:
      - models.md
      - config.md
      - commands.md
      - python.md
      - findings.md
      - conventions.md
      - limits.md
      - benchmarks.md
  - For developers:
      - architecture.md
      - algorithms.md
      - formats.md
