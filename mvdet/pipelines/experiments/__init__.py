"""The experiments of Chiu, Kaelbling and Lozano-Pérez."""
