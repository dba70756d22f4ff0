# The CPU path and the tests. For a GPU, add cu12 or cu13 to the extras.
name: mumi-gpu
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - numba>=0.64,<0.69
  - numpy
  - pandas
  - scikit-learn
  - scipy
  - pip
  - pip:
      - -e .[test,lint]
