"""Tables, HTML, plots and the report."""
