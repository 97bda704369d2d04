"""What operators watch: probes, metrics and traces."""
