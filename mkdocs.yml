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
      - getting-started.md
      - tutorial-properties.md
      - tutorial-genomics.md
      - lammps.md
      - active-learning.md
      - own-model.md
  - Models:
      - deeppot.md
      - deepmd.md
      - m3gnet.md
      - megnet.md
      - genomics.md
      - seqnn.md
      - baskerville.md
  - Data:
      - data.md
      - genome-data.md
      - check.md
      - findings.md
      - conventions.md
      - limits.md
  - Running:
      - runs.md
      - testing.md
      - record.md
      - guard.md
      - report.md
      - tracking.md
      - cluster.md
      - storage.md
      - troubleshooting.md
  - Other trainers:
      - lightning.md
      - keras.md
  - Reference:
      - config.md
      - defaults.md
      - optim.md
      - python.md
      - measurements.md
      - benchmarks.md
      - drill.md
      - comparison.md
      - architecture.md
