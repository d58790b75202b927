"""A live web page of a cluster's runs and pools, from its RPC alone."""
