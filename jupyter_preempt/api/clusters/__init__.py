"""Lists what a cluster has, and checks that a profile works."""
