# In a checkout:  conda env create -f environment.yml && conda activate gradschool && gradschool start
name: gradschool
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch>=2.10
  - tensorflow>=2.19
  - keras>=3.8
  - numpy<2.6 # TensorFlow cannot be imported beside 2.6.
  - jupyterlab>=4.2,<5
  - nbgrader>=0.9.5,<0.10
  - distributed
  - cloudpickle
  - filelock
  - jupytext
  - matplotlib-base
  - msgspec
  - nbval
  - nh3
  - openpyxl
  - psutil
  - python-tzdata
  - rich
  - scikit-learn
  - tqdm
  - transformers>=4.57
  - typer
  - pip
  - pip:
      - -e .
