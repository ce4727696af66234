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
  - Start:
      - tutorial.md
      - gallery.md
      - faq.md
  - Bring your program:
      - imperative.md
      - accelerate.md
      - coming-from-jax.md
      - foreign-source.md
      - kernels.md
  - Write a model:
      - arrays.md
      - transformations.md
      - control-flow.md
      - lengths.md
      - random.md
      - effects.md
      - parametrized.md
  - Solve a problem:
      - products.md
      - linear-algebra.md
      - sparse.md
      - solvers.md
      - ode.md
      - interpolation.md
      - scipy.md
      - fenics.md
      - science.md
  - Run it fast:
      - compiling.md
      - shapes.md
      - xla.md
      - cuda.md
      - mpi.md
  - Call it from elsewhere:
      - bridges.md
      - export.md
  - Extend Ferrule:
      - primitives.md
      - interpreters.md
      - extending.md
      - architecture.md
  - Look something up:
      - reference.md
      - limits.md
      - platforms.md
      - speed.md
      - testing.md
