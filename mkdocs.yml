site_name: Ferrule
site_dir: out/manual
theme: readthedocs
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - coming-from-jax.md
  - gallery.md
  - faq.md
  - Programs:
      - arrays.md
      - lengths.md
      - transformations.md
      - control-flow.md
      - linear-algebra.md
      - random.md
      - scipy.md
      - solvers.md
      - ode.md
      - effects.md
      - parametrized.md
  - Running them:
      - compiling.md
      - shapes.md
      - xla.md
      - mpi.md
      - bridges.md
  - Extending Ferrule:
      - kernels.md
      - cuda.md
      - primitives.md
      - interpreters.md
      - extending.md
  - Science:
      - science.md
      - fenics.md
  - Look-up:
      - reference.md
      - array-api.md
      - limits.md
      - speed.md
      - testing.md
      - architecture.md
