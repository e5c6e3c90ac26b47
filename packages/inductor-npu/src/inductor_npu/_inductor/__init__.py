"""The Inductor backend proper. Only this package imports Inductor."""
