"""Tell the user about a run, through progress, reports, model cards and HTML pages."""
