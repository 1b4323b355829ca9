"""From datasets to weighted global batches, and from those to a rank's micro-batches."""
