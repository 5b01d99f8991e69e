defaults:
  - linear
