"""Settings whose best value depends on the machine: their keys, and the winners found."""
