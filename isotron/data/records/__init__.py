"""From a file of records to a dataset of samples, by way of the token cache."""
