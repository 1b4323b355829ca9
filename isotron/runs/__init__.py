"""A run on disk: its folder, its data, and the identity by which a job finds it again."""
