"""What a model in memory makes of a checkpoint: its names, its ties and its layers' orientation."""
