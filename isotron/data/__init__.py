"""The data pipeline: files become records, records become samples, and samples become weighted batches."""
