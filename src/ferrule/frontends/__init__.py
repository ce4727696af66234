"""Other languages' code as Ferrule programs. `cells` is the builder that the front ends share."""
