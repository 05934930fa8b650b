"""What a run tells its user: progress, reports, model cards and HTML pages."""
