"""The Potemkin model of Chiu, Kaelbling and Lozano-Pérez."""
